// The entry points of Transformer Engine. Each only gathers its arguments for api/passes.h.
#include <transformer_engine/fused_attn.h>

#include "api/layout.h"
#include "api/passes.h"
#include "api/tensor.h"

using namespace te_rocm;

NVTE_Fused_Attn_Backend nvte_get_fused_attn_backend(
    bool is_training, NVTEDType q_dtype, NVTEDType kv_dtype, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    float dropout, size_t num_attn_heads, size_t num_gqa_groups, size_t max_seqlen_q,
    size_t max_seqlen_kv, size_t head_dim_qk, size_t head_dim_v, int64_t window_size_left,
    int64_t window_size_right, bool return_max_logit, bool /*cuda_graph*/) {
  return reporting_as(__func__, [&] {
    return backend_for({q_dtype, num_attn_heads, max_seqlen_q},
                       {kv_dtype, num_gqa_groups, max_seqlen_kv}, head_dim_qk, head_dim_v,
                       {1, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                        window_size_left, window_size_right},
                       is_training, return_max_logit);
  });
}

void nvte_fused_attn_fwd(NVTETensor Q, NVTETensor K, NVTETensor V, NVTETensor Bias,
                         NVTETensor SoftmaxOffset, NVTETensor S, NVTETensor O, NVTETensorPack* aux,
                         NVTETensor cu_seqlens_q, NVTETensor cu_seqlens_kv,
                         NVTETensor cu_seqlens_q_padded, NVTETensor cu_seqlens_kv_padded,
                         NVTETensor page_table_k, NVTETensor page_table_v, NVTETensor rng_state,
                         size_t max_seqlen_q, size_t max_seqlen_kv, bool is_training,
                         bool return_max_logit, bool /*cuda_graph*/, float attn_scale,
                         float dropout, NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type,
                         NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
                         int64_t window_size_left, int64_t window_size_right, NVTETensor workspace,
                         void* stream) {
  reporting_as(__func__, [&] {
    const Inputs inputs{{tensor_of(Q), tensor_of(K), tensor_of(V)},
                        {tensor_of(cu_seqlens_q), tensor_of(cu_seqlens_q_padded), max_seqlen_q},
                        {tensor_of(cu_seqlens_kv), tensor_of(cu_seqlens_kv_padded), max_seqlen_kv},
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    refuse_pages(page_table_k, page_table_v);
    forward(inputs, {Bias, SoftmaxOffset, rng_state, O, S, is_training, return_max_logit}, aux,
            workspace, stream);
  });
}

void nvte_fused_attn_bwd(NVTETensor Q, NVTETensor K, NVTETensor V, NVTETensor O, NVTETensor dO,
                         NVTETensor S, NVTETensor /*dP*/, const NVTETensorPack* aux, NVTETensor dQ,
                         NVTETensor dK, NVTETensor dV, NVTETensor dBias, NVTETensor dSoftmaxOffset,
                         NVTETensor cu_seqlens_q, NVTETensor cu_seqlens_kv,
                         NVTETensor cu_seqlens_q_padded, NVTETensor cu_seqlens_kv_padded,
                         size_t max_seqlen_q, size_t max_seqlen_kv, float attn_scale, float dropout,
                         NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type,
                         NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
                         int64_t window_size_left, int64_t window_size_right, bool deterministic,
                         bool /*cuda_graph*/, NVTETensor workspace, void* stream) {
  reporting_as(__func__, [&] {
    const Inputs inputs{{tensor_of(Q), tensor_of(K), tensor_of(V)},
                        {tensor_of(cu_seqlens_q), tensor_of(cu_seqlens_q_padded), max_seqlen_q},
                        {tensor_of(cu_seqlens_kv), tensor_of(cu_seqlens_kv_padded), max_seqlen_kv},
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    backward(inputs,
             {O,
              dO,
              S,
              {tensor_of(dQ), tensor_of(dK), tensor_of(dV)},
              dBias,
              dSoftmaxOffset,
              deterministic},
             aux, workspace, stream);
  });
}

void nvte_fused_attn_fwd_kvpacked(
    NVTETensor Q, NVTETensor KV, NVTETensor Bias, NVTETensor SoftmaxOffset, NVTETensor S,
    NVTETensor O, NVTETensorPack* aux, NVTETensor cu_seqlens_q, NVTETensor cu_seqlens_kv,
    NVTETensor cu_seqlens_q_padded, NVTETensor cu_seqlens_kv_padded, NVTETensor page_table_k,
    NVTETensor page_table_v, NVTETensor rng_state, size_t max_seqlen_q, size_t max_seqlen_kv,
    bool is_training, bool return_max_logit, bool /*cuda_graph*/, float attn_scale, float dropout,
    NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type,
    NVTE_Softmax_Type softmax_type, int64_t window_size_left, int64_t window_size_right,
    NVTETensor workspace, void* stream) {
  reporting_as(__func__, [&] {
    const Inputs inputs{unpack_kv("KV", Q, KV, qkv_layout),
                        {tensor_of(cu_seqlens_q), tensor_of(cu_seqlens_q_padded), max_seqlen_q},
                        {tensor_of(cu_seqlens_kv), tensor_of(cu_seqlens_kv_padded), max_seqlen_kv},
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    refuse_pages(page_table_k, page_table_v);
    forward(inputs, {Bias, SoftmaxOffset, rng_state, O, S, is_training, return_max_logit}, aux,
            workspace, stream);
  });
}

void nvte_fused_attn_bwd_kvpacked(
    NVTETensor Q, NVTETensor KV, NVTETensor O, NVTETensor dO, NVTETensor S, NVTETensor /*dP*/,
    const NVTETensorPack* aux, NVTETensor dQ, NVTETensor dKV, NVTETensor dBias,
    NVTETensor dSoftmaxOffset, NVTETensor cu_seqlens_q, NVTETensor cu_seqlens_kv,
    NVTETensor cu_seqlens_q_padded, NVTETensor cu_seqlens_kv_padded, size_t max_seqlen_q,
    size_t max_seqlen_kv, float attn_scale, float dropout, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    int64_t window_size_left, int64_t window_size_right, bool deterministic, bool /*cuda_graph*/,
    NVTETensor workspace, void* stream) {
  reporting_as(__func__, [&] {
    const Inputs inputs{unpack_kv("KV", Q, KV, qkv_layout),
                        {tensor_of(cu_seqlens_q), tensor_of(cu_seqlens_q_padded), max_seqlen_q},
                        {tensor_of(cu_seqlens_kv), tensor_of(cu_seqlens_kv_padded), max_seqlen_kv},
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    backward(
        inputs,
        {O, dO, S, unpack_kv("dKV", dQ, dKV, qkv_layout), dBias, dSoftmaxOffset, deterministic},
        aux, workspace, stream);
  });
}

void nvte_fused_attn_fwd_qkvpacked(NVTETensor QKV, NVTETensor Bias, NVTETensor SoftmaxOffset,
                                   NVTETensor S, NVTETensor O, NVTETensorPack* aux,
                                   NVTETensor cu_seqlens, NVTETensor cu_seqlens_padded,
                                   NVTETensor rng_state, size_t max_seqlen, bool is_training,
                                   bool return_max_logit, bool /*cuda_graph*/, float attn_scale,
                                   float dropout, NVTE_QKV_Layout qkv_layout,
                                   NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type,
                                   NVTE_Softmax_Type softmax_type, int64_t window_size_left,
                                   int64_t window_size_right, NVTETensor workspace, void* stream) {
  reporting_as(__func__, [&] {
    const Lengths lengths{tensor_of(cu_seqlens), tensor_of(cu_seqlens_padded), max_seqlen};
    const Inputs inputs{unpack_qkv("QKV", QKV, qkv_layout),
                        lengths,
                        lengths,
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    forward(inputs, {Bias, SoftmaxOffset, rng_state, O, S, is_training, return_max_logit}, aux,
            workspace, stream);
  });
}

void nvte_fused_attn_bwd_qkvpacked(NVTETensor QKV, NVTETensor O, NVTETensor dO, NVTETensor S,
                                   NVTETensor /*dP*/, const NVTETensorPack* aux, NVTETensor dQKV,
                                   NVTETensor dBias, NVTETensor dSoftmaxOffset,
                                   NVTETensor cu_seqlens, NVTETensor cu_seqlens_padded,
                                   size_t max_seqlen, float attn_scale, float dropout,
                                   NVTE_QKV_Layout qkv_layout, NVTE_Bias_Type bias_type,
                                   NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
                                   int64_t window_size_left, int64_t window_size_right,
                                   bool deterministic, bool /*cuda_graph*/, NVTETensor workspace,
                                   void* stream) {
  reporting_as(__func__, [&] {
    const Lengths lengths{tensor_of(cu_seqlens), tensor_of(cu_seqlens_padded), max_seqlen};
    const Inputs inputs{unpack_qkv("QKV", QKV, qkv_layout),
                        lengths,
                        lengths,
                        {attn_scale, dropout, qkv_layout, bias_type, attn_mask_type, softmax_type,
                         window_size_left, window_size_right}};
    backward(inputs,
             {O, dO, S, unpack_qkv("dQKV", dQKV, qkv_layout), dBias, dSoftmaxOffset, deterministic},
             aux, workspace, stream);
  });
}
