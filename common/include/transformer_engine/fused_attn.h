/* Fused attention with the C interface of Transformer Engine v2.10. These functions wrap
 * nvte_attn_run and throw std::runtime_error where it returns a status, so a C program that must
 * survive errors uses attention.h. */
#ifndef TRANSFORMER_ENGINE_FUSED_ATTN_H_
#define TRANSFORMER_ENGINE_FUSED_ATTN_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* B batch, S sequence, T tokens of all sequences, H heads, D channels. A digit is the axis along
 * which Q, K and V, or K and V, share a buffer. */
typedef enum NVTE_QKV_Layout {
  NVTE_SB3HD = 0,
  NVTE_SBH3D = 1,
  NVTE_SBHD_SB2HD = 2,
  NVTE_SBHD_SBH2D = 3,
  NVTE_SBHD_SBHD_SBHD = 4,
  NVTE_BS3HD = 5,
  NVTE_BSH3D = 6,
  NVTE_BSHD_BS2HD = 7,
  NVTE_BSHD_BSH2D = 8,
  NVTE_BSHD_BSHD_BSHD = 9,
  NVTE_T3HD = 10,
  NVTE_TH3D = 11,
  NVTE_THD_T2HD = 12,
  NVTE_THD_TH2D = 13,
  NVTE_THD_THD_THD = 14,
  NVTE_SBHD_BSHD_BSHD = 15,
  NVTE_BSHD_SBHD_SBHD = 16,
  NVTE_THD_BSHD_BSHD = 17,
  NVTE_THD_SBHD_SBHD = 18,
  NVTE_Paged_KV_BSHD_BSHD_BSHD = 19,
  NVTE_Paged_KV_BSHD_SBHD_SBHD = 20,
  NVTE_Paged_KV_SBHD_BSHD_BSHD = 21,
  NVTE_Paged_KV_SBHD_SBHD_SBHD = 22,
  NVTE_Paged_KV_THD_BSHD_BSHD = 23,
  NVTE_Paged_KV_THD_SBHD_SBHD = 24
} NVTE_QKV_Layout;

typedef enum NVTE_QKV_Layout_Group {
  NVTE_3HD = 0,
  NVTE_H3D = 1,
  NVTE_HD_2HD = 2,
  NVTE_HD_H2D = 3,
  NVTE_HD_HD_HD = 4,
  NVTE_Paged_KV_HD_HD_HD = 5
} NVTE_QKV_Layout_Group;

/* X_2Y has Q in format X, and K and V in format Y. */
typedef enum NVTE_QKV_Format {
  NVTE_SBHD = 0,
  NVTE_BSHD = 1,
  NVTE_THD = 2,
  NVTE_BSHD_2SBHD = 3,
  NVTE_SBHD_2BSHD = 4,
  NVTE_THD_2BSHD = 5,
  NVTE_THD_2SBHD = 6
} NVTE_QKV_Format;

typedef enum NVTE_Bias_Type {
  NVTE_NO_BIAS = 0,
  NVTE_PRE_SCALE_BIAS = 1,
  NVTE_POST_SCALE_BIAS = 2,
  NVTE_ALIBI = 3
} NVTE_Bias_Type;

typedef enum NVTE_Mask_Type {
  NVTE_NO_MASK = 0,
  NVTE_PADDING_MASK = 1,
  NVTE_CAUSAL_MASK = 2,
  NVTE_PADDING_CAUSAL_MASK = 3,
  NVTE_CAUSAL_BOTTOM_RIGHT_MASK = 4,
  NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK = 5
} NVTE_Mask_Type;

typedef enum NVTE_Softmax_Type {
  NVTE_VANILLA_SOFTMAX = 0,
  NVTE_OFF_BY_ONE_SOFTMAX = 1,
  NVTE_LEARNABLE_SOFTMAX = 2
} NVTE_Softmax_Type;

/* NVTE_CK stands for both ck-v2 and ck-v3. */
typedef enum NVTE_Fused_Attn_Backend {
  NVTE_No_Backend = -1,
  NVTE_AOTriton = 0,
  NVTE_CK = 1
} NVTE_Fused_Attn_Backend;

NVTE_API NVTE_QKV_Layout_Group nvte_get_qkv_layout_group(NVTE_QKV_Layout qkv_layout);
NVTE_API NVTE_QKV_Format nvte_get_qkv_format(NVTE_QKV_Layout qkv_layout);
NVTE_API NVTE_QKV_Format nvte_get_q_format(NVTE_QKV_Layout qkv_layout);
NVTE_API NVTE_QKV_Format nvte_get_kv_format(NVTE_QKV_Layout qkv_layout);

/* The backend that such a forward gets on the current GPU, or on the CPU if there is no GPU.
 * After NVTE_No_Backend, nvte_attn_last_error says why. */
NVTE_API NVTE_Fused_Attn_Backend nvte_get_fused_attn_backend(
    bool is_training, NVTEDType q_dtype, NVTEDType kv_dtype, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    float dropout, size_t num_attn_heads, size_t num_gqa_groups, size_t max_seqlen_q,
    size_t max_seqlen_kv, size_t head_dim_qk, size_t head_dim_v, int64_t window_size_left,
    int64_t window_size_right, bool return_max_logit, bool cuda_graph);

/* Call each entry point twice. While `workspace` has no data nothing is launched: the call sets the
 * shape and dtype of the workspace and, in a forward, the size and entries of the aux pack. Give
 * memory to the workspace, the log-sum-exp and the row maxima, then call again.
 *
 * The aux pack holds, in order: the log-sum-exp; rng_state; Bias if it is dense; SoftmaxOffset
 * unless the softmax is vanilla; the row maxima if return_max_logit; and an entry of shape
 * [0, family] that names the NVTEAttnDropoutFamily that drew the dropout mask.
 *
 * The call runs on the device that holds Q, and host memory means the CPU. The batch size is one
 * less than the length of cu_seqlens, and strides follow from the layout. Pass empty tensors for
 * what is not used or not wanted. `stream` is a cudaStream_t or a hipStream_t. dP and cuda_graph
 * have no effect.
 *
 * The backward needs what rounding took from O and the log-sum-exp, and runs the forward again to
 * get it, unless both passes are given the same S: kNVTEByte, with 8 + O's head size bytes for each
 * element of the log-sum-exp. */
NVTE_API void nvte_fused_attn_fwd(
    const NVTETensor Q, const NVTETensor K, const NVTETensor V, const NVTETensor Bias,
    const NVTETensor SoftmaxOffset, NVTETensor S, NVTETensor O, NVTETensorPack* Aux_CTX_Tensors,
    const NVTETensor cu_seqlens_q, const NVTETensor cu_seqlens_kv,
    const NVTETensor cu_seqlens_q_padded, const NVTETensor cu_seqlens_kv_padded,
    const NVTETensor page_table_k, const NVTETensor page_table_v, const NVTETensor rng_state,
    size_t max_seqlen_q, size_t max_seqlen_kv, bool is_training, bool return_max_logit,
    bool cuda_graph, float attn_scale, float dropout, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    int64_t window_size_left, int64_t window_size_right, NVTETensor workspace, void* stream);

NVTE_API void nvte_fused_attn_bwd(
    const NVTETensor Q, const NVTETensor K, const NVTETensor V, const NVTETensor O,
    const NVTETensor dO, const NVTETensor S, NVTETensor dP, const NVTETensorPack* Aux_CTX_Tensors,
    NVTETensor dQ, NVTETensor dK, NVTETensor dV, NVTETensor dBias, NVTETensor dSoftmaxOffset,
    const NVTETensor cu_seqlens_q, const NVTETensor cu_seqlens_kv,
    const NVTETensor cu_seqlens_q_padded, const NVTETensor cu_seqlens_kv_padded,
    size_t max_seqlen_q, size_t max_seqlen_kv, float attn_scale, float dropout,
    NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type,
    NVTE_Softmax_Type softmax_type, int64_t window_size_left, int64_t window_size_right,
    bool deterministic, bool cuda_graph, NVTETensor workspace, void* stream);

/* For layouts with 2HD or H2D. */
NVTE_API void nvte_fused_attn_fwd_kvpacked(
    const NVTETensor Q, const NVTETensor KV, const NVTETensor Bias, const NVTETensor SoftmaxOffset,
    NVTETensor S, NVTETensor O, NVTETensorPack* Aux_CTX_Tensors, const NVTETensor cu_seqlens_q,
    const NVTETensor cu_seqlens_kv, const NVTETensor cu_seqlens_q_padded,
    const NVTETensor cu_seqlens_kv_padded, const NVTETensor page_table_k,
    const NVTETensor page_table_v, const NVTETensor rng_state, size_t max_seqlen_q,
    size_t max_seqlen_kv, bool is_training, bool return_max_logit, bool cuda_graph,
    float attn_scale, float dropout, NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type,
    NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type, int64_t window_size_left,
    int64_t window_size_right, NVTETensor workspace, void* stream);

NVTE_API void nvte_fused_attn_bwd_kvpacked(
    const NVTETensor Q, const NVTETensor KV, const NVTETensor O, const NVTETensor dO,
    const NVTETensor S, NVTETensor dP, const NVTETensorPack* Aux_CTX_Tensors, NVTETensor dQ,
    NVTETensor dKV, NVTETensor dBias, NVTETensor dSoftmaxOffset, const NVTETensor cu_seqlens_q,
    const NVTETensor cu_seqlens_kv, const NVTETensor cu_seqlens_q_padded,
    const NVTETensor cu_seqlens_kv_padded, size_t max_seqlen_q, size_t max_seqlen_kv,
    float attn_scale, float dropout, NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type,
    NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type, int64_t window_size_left,
    int64_t window_size_right, bool deterministic, bool cuda_graph, NVTETensor workspace,
    void* stream);

/* For layouts with 3HD or H3D. */
NVTE_API void nvte_fused_attn_fwd_qkvpacked(
    const NVTETensor QKV, const NVTETensor Bias, const NVTETensor SoftmaxOffset, NVTETensor S,
    NVTETensor O, NVTETensorPack* Aux_CTX_Tensors, const NVTETensor cu_seqlens,
    const NVTETensor cu_seqlens_padded, const NVTETensor rng_state, size_t max_seqlen,
    bool is_training, bool return_max_logit, bool cuda_graph, float attn_scale, float dropout,
    NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type,
    NVTE_Softmax_Type softmax_type, int64_t window_size_left, int64_t window_size_right,
    NVTETensor workspace, void* stream);

NVTE_API void nvte_fused_attn_bwd_qkvpacked(
    const NVTETensor QKV, const NVTETensor O, const NVTETensor dO, const NVTETensor S,
    NVTETensor dP, const NVTETensorPack* Aux_CTX_Tensors, NVTETensor dQKV, NVTETensor dBias,
    NVTETensor dSoftmaxOffset, const NVTETensor cu_seqlens, const NVTETensor cu_seqlens_padded,
    size_t max_seqlen, float attn_scale, float dropout, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    int64_t window_size_left, int64_t window_size_right, bool deterministic, bool cuda_graph,
    NVTETensor workspace, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* TRANSFORMER_ENGINE_FUSED_ATTN_H_ */
