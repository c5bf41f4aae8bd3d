// ck-v3 on NVIDIA: which calls the Hopper kernels take.
#include "core/backend.h"

#include <algorithm>
#include <array>

#include "core/dropout.h"
#include "core/mask_tiles.h"
#include "decode/launch.h"
#include "fp8/launch.h"
#include "launch.h"
#include "rounds.h"
#include "runtime/gpu_runtime.h"

namespace te_rocm {
namespace {

using namespace hopper;

constexpr int64_t kMaxTiles = int64_t{1} << 30;
constexpr int64_t kMaxBiasGradient = int64_t{1} << 28;

// The copy engine and the 16-byte stores need whole vectors. A tensor map takes no zero stride, and
// a RaggedMap counts vectors in 31 bits.
bool suits_copy_engine(const Problem& problem, const Rows& tensor, const Sequences& side,
                       int64_t heads, int64_t entries) {
  const bool has_bytes = is_fp8(problem) && (&tensor == &problem.q || &tensor == &problem.k ||
                                             &tensor == &problem.v || &tensor == &problem.d_out);
  const int64_t vector = has_bytes ? 16 : 8;
  const auto steps_well = [&](int64_t stride, int64_t size) {
    return size == 1 || (stride > 0 && stride % vector == 0 && stride * size < vector << 30);
  };
  return !tensor.data ||
         (reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
          steps_well(tensor.row_stride, side.rows) && steps_well(tensor.head_stride, heads) &&
          steps_well(tensor.batch_stride, side.packed ? 1 : entries));
}

bool has_fitting_strides(const Problem& p) {
  const auto suits_queries = [&](const Rows* rows) {
    return suits_copy_engine(p, *rows, p.queries, p.heads, p.batch);
  };
  const auto suits_keys = [&](const Rows* rows) {
    return suits_copy_engine(p, *rows, stored_keys(p), p.kv_heads,
                             p.pages.table ? p.pages.count : p.batch);
  };
  return std::ranges::all_of(std::array{&p.q, &p.out, &p.d_out, &p.d_q}, suits_queries) &&
         std::ranges::all_of(std::array{&p.k, &p.v, &p.d_k, &p.d_v}, suits_keys) &&
         has_whole_vectors(p.out_residual);
}

bool decodes(const Call& call) {
  return call.pass == NVTE_ATTN_FORWARD && is_decoding(call.problem) && !is_fp8(call.problem);
}

// The kernels divide these by each other.
bool is_moderate(float factor) { return factor > 1e-12f && factor < 1e12f; }

// A mask of pairs is itself larger than its lists.
bool lists_outgrow_tokens(const Problem& p) {
  if (has_mask_of_pairs(p) || !(features_of(p) & kMask)) return false;
  constexpr int64_t kAlwaysAllowed = 64 << 20;
  const int64_t bytes_of_query = keys_in_view(p) * sizeof(Visit) / (kMaskTile * kWarpgroupRows);
  return bytes_of_query > p.heads * p.head_dim_qk * kElementBytes &&
         bytes_of_query * pair_extent(p.queries) > kAlwaysAllowed;
}

// Taller tiles waste more at the ends of sequences and at the edges of a window.
bool suits_tall_tiles(const Problem& p) {
  constexpr int64_t kLeastRows = 1024;
  const int64_t mean_reach = p.queries.max_length / (p.window_right < 0 ? 1 : 2);
  return mean_reach >= kLeastRows && window_reach(p.window_left) >= kLeastRows;
}

const Image* image_for(const Call& call) {
  const Problem& p = call.problem;
  if (is_fp8(p)) return find_fp8_image(p, call.pass);
  if (decodes(call))
    return find_image("decode_sweep", dtype_name(p.dtype), kAny, p.head_dim_qk, p.head_dim_v);
  const uint32_t features = features_of(p) | (p.pages.table ? kPaged : kPlain);
  const auto find = [&](std::string_view kernel) {
    return find_image(kernel, dtype_name(p.dtype), features, p.head_dim_qk, p.head_dim_v);
  };
  if (call.pass == NVTE_ATTN_BACKWARD) {
    const Image* direct = has_one_key_tile(p) ? find(kShortKernel) : nullptr;
    if (direct && visits_all_queries(p)) return direct;
    const Image* part = features == kPlain ? find(kPartKernel) : nullptr;
    if (part && parts_of_sweeps(p, *part) > 1) return part;
    return direct ? direct : find("backward");
  }
  if (features == kPlain && suits_tall_tiles(p)) {
    if (const Image* tall = find("forward_tall")) return tall;
  }
  if (p.keys.max_length <= kWarpgroupRows) {
    if (const Image* narrow = find("forward_short")) return narrow;
  }
  const Image* usual = find("forward");
  if (!usual || !suits_pairs(p, *usual)) return usual;
  const Image* pair = find(kPairKernel);
  return pair && pair->head_dim_qk == usual->head_dim_qk ? pair : usual;
}

std::vector<std::string> refusals_of(const Call& call) {
  const Problem& p = call.problem;
  const bool is_backward = call.pass == NVTE_ATTN_BACKWARD;
  const DropoutRate rate(p.dropout);
  std::vector<std::string> reasons;
  const auto refuse_if = [&](bool condition, const char* reason) {
    if (condition) reasons.emplace_back(reason);
  };
  if (has_dense_bias(p)) {
    refuse_if(!is_stored_whole(p),
              "needs a bias that spans all queries and keys, and is not expanded");
    refuse_if(p.d_bias.data && element_count(p.bias) > kMaxBiasGradient,
              "sums a bias gradient in fp32, and takes none above 2^28 elements");
  }
  refuse_if(p.pages.table && (is_fp8(p) || p.pages.size % kPageRowMultiple != 0),
            "reads a paged KV cache only in 16 bits, and in pages of a multiple of 8 tokens");
  refuse_if(decodes(call) && features_of(p) & kMask, "decodes with cu_seqlens, not with a mask");
  refuse_if(lists_outgrow_tokens(p),
            "would list the tiles of this padding mask in more memory than q takes");
  refuse_if(has_dense_bias(p) && element_count(p.bias) == 0, "takes no empty tensors");
  if (is_fp8(p)) {
    refuse_if(p.fp8.qkv_dtype != kNVTEFloat8E4M3, "FP8 takes q, k and v only as e4m3");
    refuse_if((p.head_dim_qk | p.head_dim_v) % 16 != 0,
              "FP8 needs head sizes that are multiples of 16");
  } else {
    refuse_if(!is_moderate(p.scale) || (p.softcap > 0 && !is_moderate(p.softcap)),
              "needs a positive scale, and a scale and softcap within 1e-12 to 1e12");
  }
  refuse_if(rate.threshold == DropoutRate::kDraws, "takes no dropout of 1");
  refuse_if(is_backward && p.deterministic && p.d_bias.data &&
                (p.queries.cu_seqlens || p.keys.cu_seqlens || features_of(p) & kMask),
            "sums the bias gradient under a mask or cu_seqlens in any order, and "
            "deterministic results were asked for");
  refuse_if((p.head_dim_qk | p.head_dim_v) % 8 != 0, "needs head sizes that are multiples of 8");
  refuse_if(
      reasons.empty() && !has_fitting_strides(p),
      "needs 16-byte aligned tensors, with strides that are positive multiples of 16 bytes and "
      "axes that span under 16 GiB");
  return reasons;
}

std::string describe_missing_image(const Problem& problem) {
  std::string features = problem.pages.table ? " with pages" : "";
  for (const auto& [bit, name] : {std::pair{kBias, "a bias"},
                                  {kMask, "a mask"},
                                  {kAlibi, "ALiBi"},
                                  {kSoftcap, "softcap"},
                                  {kDropout, "dropout"}}) {
    if (features_of(problem) & bit)
      features.append(features.empty() ? " with " : " and ").append(name);
  }
  return std::string(is_fp8(problem) ? "has no FP8 kernel" : "has no kernel") +
         " of this pass for heads of " + std::to_string(problem.head_dim_qk) + "/" +
         std::to_string(problem.head_dim_v) + features;
}

template <typename PassLaunch>
Plan plan_of(const PassLaunch& launch, const Image& image) {
  if (launch.most_tiles() > kMaxTiles)
    return {{"takes at most 2^30 tiles; split the batch"}, {}, 0};
  return {{}, image.name, launch.workspace_bytes()};
}

class HopperBackend final : public Backend {
 public:
  std::string absence(const Call& call) const override {
    const std::string& architecture = gpu_runtime()->info(call.problem.device_index).architecture;
    if (architecture != "sm_90")
      return "needs a Hopper GPU (sm_90), and this one is " + architecture;
    return images().empty() ? images_absence() : "";
  }

  Needs takes(const Problem& problem) const override {
    const Needs masks = is_fp8(problem) ? 0 : kNeedPaddingMask | kNeedMask | kNeedTiledMask;
    return masks | kNeedFp8 | kNeedLengths | kNeedPages | kNeedWindow | kNeedPreScaleBias |
           kNeedPostScaleBias | kNeedAlibi | kNeedSoftcap | kNeedSinks | kNeedDropout |
           kNeedMaxLogit | kNeedLseGradient | kNeedDeterminism;
  }

  Plan plan(const Call& call) const override {
    if (auto reasons = refusals_of(call); !reasons.empty()) return {std::move(reasons), {}, 0};
    const Image* image = image_for(call);
    if (!image) return {{describe_missing_image(call.problem)}, {}, 0};
    if (decodes(call)) return plan_of(DecodeLaunch(call.problem, *image, nullptr), *image);
    if (is_fp8(call.problem)) return plan_of(Rounds<Fp8Launch>(call, *image), *image);
    return plan_of(Rounds<Launch>(call, *image), *image);
  }

  void launch(const Call& call, void* workspace, void* stream) const override {
    const Image& image = *image_for(call);
    if (is_fp8(call.problem)) {
      Rounds<Fp8Launch>(call, image).run(workspace, stream);
    } else if (decodes(call)) {
      DecodeLaunch(call.problem, image, workspace).run(stream);
    } else {
      Rounds<Launch>(call, image).run(workspace, stream);
    }
  }

  void write_dropout_mask(const Call& call, uint8_t* keep, void* stream) const override {
    launch_dropout_mask(call.problem, keep, stream);
  }
};

}  // namespace

const Backend& ck_v3_hopper_backend() {
  static const HopperBackend backend;
  return backend;
}

}  // namespace te_rocm
