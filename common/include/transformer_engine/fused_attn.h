/* Fused attention with the C interface of Transformer Engine v2.10. */
#ifndef TRANSFORMER_ENGINE_FUSED_ATTN_H_
#define TRANSFORMER_ENGINE_FUSED_ATTN_H_

#include "transformer_engine.h"

typedef enum NVTE_Bias_Type {
  NVTE_NO_BIAS = 0,
  NVTE_PRE_SCALE_BIAS = 1,
  NVTE_POST_SCALE_BIAS = 2,
  NVTE_ALIBI = 3
} NVTE_Bias_Type;

typedef enum NVTE_Softmax_Type {
  NVTE_VANILLA_SOFTMAX = 0,
  NVTE_OFF_BY_ONE_SOFTMAX = 1,
  NVTE_LEARNABLE_SOFTMAX = 2
} NVTE_Softmax_Type;

#endif /* TRANSFORMER_ENGINE_FUSED_ATTN_H_ */
