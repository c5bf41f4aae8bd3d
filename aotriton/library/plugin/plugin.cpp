// Calls libaotriton's V3 API. build.py compiles this against the installation's own headers.
#include <aotriton/config.h>
// Leaves out the deprecated V2 API of 0.12, which GCC 12 cannot parse.
#if AOTRITON_VERSION_MINOR == 12
#define AOTRITON_V2_API_FLASH_ATTN_H
#endif
#include <aotriton/flash.h>

#include <exception>
#include <mutex>
#include <string>

#include "interface.h"

namespace te_rocm::libaotriton {
namespace {

namespace amd = AOTRITON_NS;
using amd::TensorView;
using namespace amd::v3::flash;

// Fields have changed their meaning between versions, so an unknown one must not compile.
static_assert((attn_fwd_params::kVersion == 1 && attn_bwd_params::kVersion == 3) ||
                  (attn_fwd_params::kVersion == 3 && attn_bwd_params::kVersion == 6),
              "this libaotriton's structs are not those of releases 0.11 to 0.14");

intptr_t address(const void* data) { return reinterpret_cast<intptr_t>(data); }

TensorView<4> view_of(const Tensor& tensor, int32_t dtype) {
  return {address(tensor.data), std::to_array(tensor.sizes), std::to_array(tensor.strides),
          static_cast<amd::DType>(dtype)};
}

TensorView<2> statistic(const float* data, const Parameters& given) {
  const auto sizes = std::to_array(given.statistics_sizes);
  return {address(data), sizes, {sizes[1], 1}, amd::kFloat32};
}

TensorView<1> offsets(const int32_t* data, const Parameters& given) {
  const uint64_t entries = data ? given.sequences + 1 : 0;
  return {address(data), {entries}, {1}, amd::kInt32};
}

// 0.11 gives a callback the cookie, and later releases the lazy tensor itself.
template <int kRank>
void lend(amd::LazyTensor<kRank>& lazy, TensorView<kRank>& view) {
  lazy.cookie = &view;
  lazy.acquire = [](auto* argument) {
    if constexpr (std::is_void_v<std::remove_pointer_t<decltype(argument)>>) {
      return *static_cast<TensorView<kRank>*>(argument);
    } else {
      return *static_cast<TensorView<kRank>*>(argument->cookie);
    }
  };
}

// The structs' constructors set nothing, so every field is set here or by the pass.
template <typename Params>
void set_shared_fields(Params& params, const Parameters& given) {
  params.Q = view_of(given.q, given.dtype);
  params.K = view_of(given.k, given.dtype);
  params.V = view_of(given.v, given.dtype);
  params.B = view_of(given.bias, given.dtype);
  params.Out = view_of(given.out, given.dtype);
  params.L = statistic(given.lse, given);
  params.Sm_scale = given.scale;
  params.cu_seqlens_q = offsets(given.cu_seqlens_q, given);
  params.cu_seqlens_k = offsets(given.cu_seqlens_k, given);
  if constexpr (requires { params.seq_strides_q; }) {
    params.seq_strides_q = offsets(given.seq_strides_q, given);
    params.seq_strides_k = offsets(given.seq_strides_k, given);
  }
  params.Max_seqlen_q = given.max_seqlen_q;
  params.Max_seqlen_k = given.max_seqlen_k;
  params.dropout_p = given.dropout;
  params.philox_seed_ptr = {address(given.rng_state), amd::kUInt64};
  params.philox_offset1 = {given.rng_state ? address(given.rng_state + 1) : 0, amd::kUInt64};
  params.philox_offset2 = 0;
  params.causal_type = given.causal_type;
  params.varlen_type = given.varlen_type;
  params.window_left = given.window_left;
  params.window_right = given.window_right;
}

// libaotriton launches on the current device, and fills its caches of devices without a lock.
template <typename Function>
const char* on_device(int device, Function function) {
  static std::mutex mutex;
  thread_local std::string message;
  const std::lock_guard lock(mutex);
  int previous = device;
  hipGetDevice(&previous);
  message.clear();
  try {
    hipError_t status = previous == device ? hipSuccess : hipSetDevice(device);
    if (status == hipSuccess) status = function();
    if (status != hipSuccess) {
      message = "HIP error " + std::to_string(status) + ", " + hipGetErrorString(status);
    }
  } catch (const std::exception& error) {
    message = error.what();
  }
  if (previous != device) hipSetDevice(previous);
  if (message.empty()) return nullptr;
  hipGetLastError();  // Or PyTorch would report it again, after an unrelated launch.
  return message.c_str();
}

template <typename Params, typename Pass>
const char* run(Pass pass, const Params& params, const Parameters& given, int device,
                void* stream) {
  attn_options options;
  options.force_backend_index = given.backend_index;
  return on_device(device, [&] {
    return pass(params, Params::kVersion, static_cast<hipStream_t>(stream), &options);
  });
}

const char* check_device(int device) {
  return on_device(device, [] { return amd::v2::flash::check_gpu(nullptr); });
}

const char* forward(const Parameters* given, int device, void* stream) {
  attn_fwd_params params;
  set_shared_fields(params, *given);
  params.A = TensorView<2>::get_null_tensor(params.Q.dtype());
  params.encoded_softmax = TensorView<4>::get_null_tensor(params.Q.dtype());
  params.philox_seed_output = params.philox_offset_output = {0, amd::kUInt64};
  params.persistent_atomic_counter = {address(given->tile_counter), amd::kInt32};
  return run(attn_fwd, params, *given, device, stream);
}

const char* backward(const Parameters* given, int device, void* stream) {
  attn_bwd_params params;
  set_shared_fields(params, *given);
  params.DO = view_of(given->d_out, given->dtype);
  params.DQ = view_of(given->d_q, given->dtype);
  params.DK = view_of(given->d_k, given->dtype);
  params.DV = view_of(given->d_v, given->dtype);
  params.DB = view_of(given->d_bias, given->dtype);
  TensorView<2> delta = statistic(given->delta, *given);
  TensorView<4> accumulator = view_of(given->d_q_accumulator, amd::kFloat32);
  lend(params.D, delta);
  lend(params.DQ_ACC, accumulator);
  return run(attn_bwd, params, *given, device, stream);
}

}  // namespace
}  // namespace te_rocm::libaotriton

const te_rocm::libaotriton::Plugin* nvte_libaotriton() {
  using namespace te_rocm::libaotriton;
  static const Plugin plugin{
      kInterfaceVersion,
      attn_fwd_params::kVersion,
      {AOTRITON_VERSION_MAJOR, AOTRITON_VERSION_MINOR, AOTRITON_VERSION_PATCH},
      {NVTE_LIBRARY_BYTES},
      reinterpret_cast<const void*>(&attn_fwd),
      reinterpret_cast<const void*>(&hipGetDevice),
      check_device,
      forward,
      backward};
  return &plugin;
}
