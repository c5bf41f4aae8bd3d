// The entry points of Transformer Engine, with their two-call protocol and their aux pack.
#include <transformer_engine/fused_attn.h>

#include <algorithm>

#include "api/translator.h"

namespace te_rocm {
namespace {

struct ForwardArguments {
  NVTETensor bias, softmax_offset, rng_state, out, residuals;
  bool is_training, return_max_logit;
};

struct BackwardArguments {
  NVTETensor out, d_out, residuals;
  Operands gradients;
  NVTETensor d_bias, d_softmax_offset;
  bool deterministic;
};

// Where each tensor lies in the aux pack. An absent one has no slot.
struct AuxSlots {
  static constexpr size_t kLse = 0, kRngState = 1;

  AuxSlots(const Problem& problem, bool has_row_max) {
    size_t next = kRngState + 1;
    if (has_dense_bias(problem)) bias = next++;
    if (problem.softmax_type != NVTE_VANILLA_SOFTMAX) softmax_offset = next++;
    if (has_row_max) row_max = next++;
    dropout_family = next;
  }

  std::optional<size_t> bias, softmax_offset, row_max;
  size_t dropout_family;
};

void require_aux(const NVTETensorPack* aux) {
  require(aux != nullptr, "Aux_CTX_Tensors is null; expected a pack from nvte_tensor_pack_create");
  require(aux->size <= NVTE_TENSOR_PACK_MAX_SIZE, "Aux_CTX_Tensors has size ", aux->size,
          "; expected at most ", NVTE_TENSOR_PACK_MAX_SIZE);
}

// Sizes the workspace if it has no data, and otherwise runs the pass.
NVTEAttnChoice query_or_run(const Translator& call, Pass pass, Tensor& workspace, void* stream) {
  NVTEAttnChoice choice;
  const bool is_query = workspace.data == nullptr;
  const NVTEAttnStatus status =
      is_query ? nvte_attn_select(&call.problem, pass, &choice)
               : nvte_attn_run(&call.problem, pass, call.address("workspace", workspace, kNVTEByte),
                               workspace.shape.elements(), stream, &choice);
  if (status != NVTE_ATTN_OK) throw std::runtime_error(last_error);
  // A workspace of no bytes would get no address, and the second call would be a query again.
  if (is_query) workspace = {nullptr, kNVTEByte, {std::max<size_t>(choice.workspace_bytes, 1)}};
  return choice;
}

void set_training(Problem& problem, bool is_training) {
  problem.needs_backward = is_training;
  if (!is_training) problem.dropout = 0;
}

// The family travels in a shape because the host can read that without waiting for the device.
Tensor dropout_family_entry(NVTEAttnDropoutFamily family) {
  return {nullptr, kNVTEByte, {0, family}};
}

NVTEAttnDropoutFamily dropout_family_of(const NVTETensorPack& aux) {
  const Shape& shape = tensor_of(aux.tensors[aux.size - 1]).shape;
  for (const auto family :
       {NVTE_ATTN_DROPOUT_NATIVE, NVTE_ATTN_DROPOUT_CK, NVTE_ATTN_DROPOUT_LIBAOTRITON}) {
    if (shape == dropout_family_entry(family).shape) return family;
  }
  bad_argument("the last entry of Aux_CTX_Tensors has shape ", shape,
               "; expected the [0, family] that a training forward with dropout leaves there");
}

void refuse_pages(NVTETensor key_table, NVTETensor value_table) {
  require(!tensor_of(key_table).present() && !tensor_of(value_table).present(),
          "a page table is given; expected empty ones, as only nvte_attn_run takes one");
}

void forward(const Inputs& inputs, const ForwardArguments& arguments, NVTETensorPack* aux,
             NVTETensor workspace_handle, void* stream) {
  require_aux(aux);
  Tensor& workspace = mutable_tensor_of("workspace", workspace_handle);
  const bool is_query = workspace.data == nullptr;
  Translator call(inputs, is_query);
  Problem& problem = call.problem;
  set_training(problem, arguments.is_training);

  const AuxSlots slots(problem, arguments.return_max_logit);
  const auto entry = [&](size_t slot) -> Tensor& {
    return mutable_tensor_of("an entry of Aux_CTX_Tensors", aux->tensors[slot]);
  };
  const auto statistic = [&](const char* name, size_t slot) {
    if (is_query) {
      entry(slot) = {slot < aux->size ? entry(slot).data : nullptr, kNVTEFloat32,
                     call.statistic_shape()};
    }
    return call.statistic(name, entry(slot));
  };
  require(is_query || aux->size >= slots.dropout_family, "Aux_CTX_Tensors has size ", aux->size,
          "; expected ", slots.dropout_family + 1, ", from a first call with no workspace data");

  require(has_dense_bias(problem) || !tensor_of(arguments.bias).present(),
          "Bias is given; expected an empty one unless bias_type is a pre- or post-scale bias");
  require(problem.softmax_type != NVTE_VANILLA_SOFTMAX ||
              !tensor_of(arguments.softmax_offset).present(),
          "SoftmaxOffset is given; expected an empty one with NVTE_VANILLA_SOFTMAX");
  call.set_residuals(tensor_of(arguments.residuals));
  call.set_side_inputs(tensor_of(arguments.bias), tensor_of(arguments.softmax_offset),
                       tensor_of(arguments.rng_state));
  problem.out = call.like_out("O", tensor_of(arguments.out));
  problem.lse = statistic("the log-sum-exp in Aux_CTX_Tensors", AuxSlots::kLse);
  if (slots.row_max)
    problem.row_max = statistic("the row maxima in Aux_CTX_Tensors", *slots.row_max);
  const NVTEAttnChoice choice = query_or_run(call, NVTE_ATTN_FORWARD, workspace, stream);

  entry(AuxSlots::kRngState) = {tensor_of(arguments.rng_state).data, kNVTEInt64, {2}};
  if (slots.bias) entry(*slots.bias) = tensor_of(arguments.bias);
  if (slots.softmax_offset) entry(*slots.softmax_offset) = tensor_of(arguments.softmax_offset);
  entry(slots.dropout_family) =
      dropout_family_entry(problem.dropout > 0 ? choice.dropout_family : NVTE_ATTN_DROPOUT_UNKNOWN);
  aux->size = slots.dropout_family + 1;
}

void backward(const Inputs& inputs, const BackwardArguments& arguments, const NVTETensorPack* aux,
              NVTETensor workspace_handle, void* stream) {
  require_aux(aux);
  Tensor& workspace = mutable_tensor_of("workspace", workspace_handle);
  Translator call(inputs, workspace.data == nullptr);
  Problem& problem = call.problem;
  problem.deterministic = arguments.deterministic;

  const AuxSlots slots(problem, false);
  require(aux->size >= slots.dropout_family, "Aux_CTX_Tensors has size ", aux->size,
          "; expected the forward's pack, of at least ", slots.dropout_family);
  const auto entry = [&](std::optional<size_t> slot) -> const Tensor& {
    return tensor_of(slot ? aux->tensors[*slot] : nullptr);
  };
  if (problem.dropout > 0) problem.dropout_family = dropout_family_of(*aux);
  call.set_side_inputs(entry(slots.bias), entry(slots.softmax_offset), entry(AuxSlots::kRngState));
  problem.lse = call.statistic("the log-sum-exp in Aux_CTX_Tensors", entry(AuxSlots::kLse));
  problem.out = call.like_out("O", tensor_of(arguments.out));
  call.set_residuals(tensor_of(arguments.residuals));
  problem.d_out = call.like_out("dO", tensor_of(arguments.d_out));

  const auto& [d_q, d_k, d_v] = arguments.gradients;
  const Tensor &d_bias = tensor_of(arguments.d_bias),
               &d_sinks = tensor_of(arguments.d_softmax_offset);
  if (d_q.present()) problem.d_q = call.like_q("dQ", d_q);
  if (d_k.present()) problem.d_k = call.like_k("dK", d_k);
  if (d_v.present()) problem.d_v = call.like_v("dV", d_v);
  if (d_bias.present() && has_dense_bias(problem)) problem.d_bias = call.pairs("dBias", d_bias);
  if (d_sinks.present() && problem.softmax_type == NVTE_LEARNABLE_SOFTMAX) {
    problem.d_softmax_offset = call.per_head("dSoftmaxOffset", d_sinks);
  }
  query_or_run(call, NVTE_ATTN_BACKWARD, workspace, stream);
}

}  // namespace
}  // namespace te_rocm

using namespace te_rocm;

NVTE_Fused_Attn_Backend nvte_get_fused_attn_backend(
    bool is_training, NVTEDType q_dtype, NVTEDType kv_dtype, NVTE_QKV_Layout qkv_layout,
    NVTE_Bias_Type bias_type, NVTE_Mask_Type attn_mask_type, NVTE_Softmax_Type softmax_type,
    float dropout, size_t num_attn_heads, size_t num_gqa_groups, size_t max_seqlen_q,
    size_t max_seqlen_kv, size_t head_dim_qk, size_t head_dim_v, int64_t window_size_left,
    int64_t window_size_right, bool return_max_logit, bool /*cuda_graph*/) {
  return reporting_as(__func__, [&] {
    // These are the caller's mistakes, and throw. Any fault after them is a call without a backend.
    read_flags();
    require_enum("q_dtype", q_dtype, kNVTEFloat4E2M1);
    require_enum("kv_dtype", kv_dtype, kNVTEFloat4E2M1);
    const Options options = corrected({1, dropout, qkv_layout, bias_type, attn_mask_type,
                                       softmax_type, window_size_left, window_size_right});
    try {
      require(std::max(num_attn_heads, num_gqa_groups) <= kMaxBatchTimesHeads, "there are ",
              num_attn_heads, " heads in ", num_gqa_groups, " groups; expected at most ",
              kMaxBatchTimesHeads);
      // A batch of one, with no data.
      const Tensor q{nullptr, q_dtype, {max_seqlen_q, num_attn_heads, head_dim_qk}};
      const Tensor k{nullptr, kv_dtype, {max_seqlen_kv, num_gqa_groups, head_dim_qk}};
      const Tensor v{nullptr, kv_dtype, {max_seqlen_kv, num_gqa_groups, head_dim_v}};
      const Tensor ends{nullptr, kNVTEInt32, {2}};
      Translator call({{q, k, v}, {ends, {}, max_seqlen_q}, {ends, {}, max_seqlen_kv}, options},
                      true);
      Problem& problem = call.problem;
      set_training(problem, is_training);
      call.set_side_inputs({nullptr, q_dtype, {1, 1, max_seqlen_q, max_seqlen_kv}},
                           {nullptr, kNVTEFloat32, {num_attn_heads}}, {nullptr, kNVTEInt64, {2}});
      problem.out =
          call.like_out("O", {nullptr, q_dtype, {max_seqlen_q, num_attn_heads, head_dim_v}});
      problem.lse = call.statistic("lse", {nullptr, kNVTEFloat32, call.statistic_shape()});
      if (return_max_logit) problem.row_max = problem.lse;

      NVTEAttnChoice choice;
      if (nvte_attn_select(&problem, NVTE_ATTN_FORWARD, &choice) == NVTE_ATTN_OK) {
        return choice.backend == NVTE_ATTN_AOTRITON ? NVTE_AOTriton : NVTE_CK;
      }
    } catch (const std::invalid_argument& error) {
      last_error = error.what();
    }
    return NVTE_No_Backend;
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
    const Operands gradients{tensor_of(dQ), tensor_of(dK), tensor_of(dV)};
    backward(inputs, {O, dO, S, gradients, dBias, dSoftmaxOffset, deterministic}, aux, workspace,
             stream);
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
