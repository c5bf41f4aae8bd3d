/* Fused attention described by one struct of strided views. The entry points of fused_attn.h are
 * wrappers over these. Nothing here throws, and every function may be called from any thread. */
#ifndef TRANSFORMER_ENGINE_ATTENTION_H_
#define TRANSFORMER_ENGINE_ATTENTION_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "attention_views.h"
#include "fused_attn.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum NVTEAttnStatus {
  NVTE_ATTN_OK = 0,
  NVTE_ATTN_NEEDS_WORKSPACE = 1, /* Nothing ran; the choice says how many bytes to bring. */
  NVTE_ATTN_BAD_ARGUMENT = 2,    /* An unreadable NVTE_* flag counts as one. */
  NVTE_ATTN_NO_BACKEND = 3,
  NVTE_ATTN_FAILED = 4 /* The driver or the system reported an error. */
} NVTEAttnStatus;

typedef enum NVTEAttnPass { NVTE_ATTN_FORWARD = 0, NVTE_ATTN_BACKWARD = 1 } NVTEAttnPass;

typedef enum NVTEAttnDeviceType { NVTE_ATTN_CPU = 0, NVTE_ATTN_GPU = 1 } NVTEAttnDeviceType;

/* Bits, so that a set of backends is their union. */
typedef enum NVTEAttnBackend {
  NVTE_ATTN_CK_V3 = 1,
  NVTE_ATTN_CK_V2 = 2,
  NVTE_ATTN_AOTRITON = 4
} NVTEAttnBackend;

/* Kernels of one family draw the same dropout mask from the same state. A forward that names a
 * family keeps to it; one that names none takes any. */
typedef enum NVTEAttnDropoutFamily {
  NVTE_ATTN_DROPOUT_UNKNOWN = 0,
  NVTE_ATTN_DROPOUT_NATIVE = 1,
  NVTE_ATTN_DROPOUT_CK = 2, /* Composable Kernel's, on AMD GPUs */
  NVTE_ATTN_DROPOUT_LIBAOTRITON = 3
} NVTEAttnDropoutFamily;

/* Start from nvte_attn_problem_init. All pointers are on the problem's device; a null one means
 * that the tensor is absent or not wanted. Later releases only append fields. */
typedef struct NVTEAttnProblem {
  size_t struct_size;

  NVTEAttnDeviceType device_type;
  int32_t device_index;
  int32_t cpu_threads; /* 0 takes OpenMP's default. */
  uint32_t backends;   /* NVTEAttnBackend bits that override the flags; 0 follows the flags. */
  bool needs_backward; /* Forward only: refuse unless a backward can follow. */
  bool deterministic;
  bool allow_tf32;
  bool committed_to_fused; /* Too late for another family, so NVTE_FUSED_ATTN does not apply. */

  NVTEDType dtype; /* Of q, k, v, out, bias and their gradients. */
  int64_t batch, heads, kv_heads, head_dim_qk, head_dim_v;
  NVTEAttnSequences queries, keys;

  /* Query i sees key j when i + shift - window_left <= j <= i + shift + window_right, with -1 for
   * no bound. Positions count from a sequence's first token, and its length reaches to its last,
   * holes included. shift is the key length less the query length if bottom_right, else 0. */
  int64_t window_left, window_right;
  bool bottom_right;
  NVTEAttnPairs mask; /* Bytes; nonzero hides the pair. */

  /* score = cap(scale * (q.k + pre-scale bias)) + post-scale bias - slope * |i + shift - j|,
   * where cap(s) = softcap * tanh(s / softcap), or s when softcap is 0. */
  float scale, softcap;
  NVTE_Bias_Type bias_type;
  NVTEAttnPairs bias;        /* -inf and the dtype's minimum hide the pair. */
  const float* alibi_slopes; /* [heads] or [batch, heads]; null takes the default slopes. */
  int64_t alibi_slopes_batch_stride;
  NVTE_Softmax_Type softmax_type;
  const float* softmax_offset; /* [heads], the learnable sinks */

  float dropout;
  const int64_t* rng_state;             /* [seed, offset] */
  NVTEAttnDropoutFamily dropout_family; /* A backward's is from the forward's choice. */

  NVTEAttnRows q, k, v;

  /* The forward writes every row of these, padding too; the backward reads the first three. A
   * backward that lacks lse_residual or out_residual runs the forward again to get them. */
  NVTEAttnRows out;
  NVTEAttnRows lse; /* fp32 natural log-sum-exp, sinks included */
  /* Optional, fp32: what rounding took from lse, or 0 where that is -inf. It keeps gradients right
   * where scores are so large that lse has few fractional digits left. */
  NVTEAttnRows lse_residual;
  NVTEAttnRows row_max; /* Optional, fp32: a row's largest visible score, sinks excluded. */

  NVTEAttnRows d_out;
  NVTEAttnRows d_lse; /* Optional, fp32 */

  /* Each is optional, and the backward overwrites it whole. d_bias has the shape of bias. */
  NVTEAttnRows d_q, d_k, d_v;
  NVTEAttnPairs d_bias;
  float* d_softmax_offset;

  /* Optional, int8, in the shape of out, for 16-bit dtypes: what rounding took from out, or 0 from
   * a kernel that cannot tell. Times 256 for bf16, or 32 for fp16, it adds to the bits of out as an
   * fp32 number. It keeps gradients right where one key dominates or the values share a large part.
   * The fast kernels need it aligned to 8 bytes, with strides that are multiples of 8. */
  NVTEAttnRows out_residual;

  NVTEAttnPages pages; /* Forward only, with no backward to follow. */

  /* Forward only: the backward may bring d_lse, so draw no dropout mask that would rule it out. */
  bool needs_d_lse;

  NVTEAttnFp8 fp8;

  NVTEAttnTiledMask tiled_mask; /* In place of mask; absent if its tiles are null. */
} NVTEAttnProblem;

/* A cast of a 16-bit tensor on a GPU to FP8. Start from zeros and set struct_size. */
typedef struct NVTEAttnCast {
  size_t struct_size;
  int32_t device_index;
  NVTEDType source_dtype, target_dtype;
  NVTEAttnFp8Family family;
  int64_t batch, heads, head_dim;
  NVTEAttnSequences sequences;
  NVTEAttnRows source;
  NVTEAttnRows target; /* Every row is written: zeros where there is no token. */
  /* Written: the least power of two, from 2^-126, that brings the tokens into range. It is 1 for
   * all zeros. It is NaN, beside a target of zeros, where a token is not finite. */
  NVTEAttnDescale descale;
} NVTEAttnCast;

typedef struct NVTEAttnChoice {
  NVTEAttnBackend backend;
  NVTEAttnDropoutFamily dropout_family;
  size_t workspace_bytes;
  char kernel[128];
} NVTEAttnChoice;

typedef struct NVTEAttnVerdict {
  NVTEAttnBackend backend;
  bool chosen;
  const char* kernel;  /* Empty if it refused. */
  const char* reasons; /* One per line; empty if it could run the pass. */
} NVTEAttnVerdict;

typedef struct NVTEAttnOrder {
  const char* kind;  /* The call's kind, as a table of measured backends spells it. */
  const char* table; /* The path of the table that changed the order; empty if none did. */
  const char* times; /* That table's backends for this kind, with their times. */
} NVTEAttnOrder;

/* Sets a problem to its defaults: on the CPU, no window, scale 1, and everything else absent.
 * struct_size is the caller's sizeof(NVTEAttnProblem). */
NVTE_API void nvte_attn_problem_init(NVTEAttnProblem* problem, size_t struct_size);

/* Chooses a kernel and runs it on `stream` (a CUstream or hipStream_t; ignored on the CPU). The
 * workspace is 16-byte aligned memory on the device, with any contents. `choice` may be null. */
NVTE_API NVTEAttnStatus nvte_attn_run(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                      void* workspace, size_t workspace_bytes, void* stream,
                                      NVTEAttnChoice* choice);

/* Chooses as nvte_attn_run would. It reads through no pointer, and only looks at which optional
 * ones are null and at their alignment. */
NVTE_API NVTEAttnStatus nvte_attn_select(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                         NVTEAttnChoice* choice);

/* Like nvte_attn_select, with every backend's answer in order of preference. The verdicts last
 * until this thread's next call of this function. */
NVTE_API NVTEAttnStatus nvte_attn_explain(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                          const NVTEAttnVerdict** verdicts, size_t* count);

/* Where that order of preference comes from. The strings last until this thread's next call of
 * this function. */
NVTE_API NVTEAttnStatus nvte_attn_explain_order(const NVTEAttnProblem* problem, NVTEAttnPass pass,
                                                NVTEAttnOrder* order);

/* Writes 1 where the problem's forward keeps a probability and 0 where it drops one. `keep` is
 * contiguous and indexed like a full-size bias. Only rng_state is read through. */
NVTE_API NVTEAttnStatus nvte_attn_dropout_mask(const NVTEAttnProblem* problem, uint8_t* keep,
                                               void* stream);

/* The family that a GPU's FP8 kernels take, or none if it has no such kernels. */
NVTE_API NVTEAttnFp8Family nvte_attn_fp8_family(int32_t device_index);

/* Runs a cast. The other arguments, and NVTE_ATTN_NEEDS_WORKSPACE, are as in nvte_attn_run. */
NVTE_API NVTEAttnStatus nvte_attn_cast_to_fp8(const NVTEAttnCast* cast, void* workspace,
                                              size_t workspace_bytes, void* stream,
                                              NVTEAttnChoice* choice);

/* Why this thread's last failed call failed. */
NVTE_API const char* nvte_attn_last_error(void);

/* "ck-v3", "ck-v2" or "aotriton" */
NVTE_API const char* nvte_attn_backend_name(NVTEAttnBackend backend);

#ifdef __cplusplus
}
#endif

#endif /* TRANSFORMER_ENGINE_ATTENTION_H_ */
