// ck-v2 and ck-v3 on the CPU: picks the best kernels that the processor and the flags allow.
#include "core/backend.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <string>

#include "core/text.h"
#include "kernels.h"

#ifdef NVTE_CPU_X86_KERNELS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace te_rocm {
namespace {

// Each level needs all that come before it.
enum Level { kPortable, kAvx2, kAvx512, kAvx512Bf16, kAmx };
constexpr const char* kLevelNames[] = {"portable", "avx2", "avx512", "avx512_bf16", "amx"};

#ifdef NVTE_CPU_X86_KERNELS

constexpr const cpu::Kernels* kKernels[] = {&cpu::kPortableKernels, &cpu::kAvx2Kernels,
                                            &cpu::kAvx512Kernels, &cpu::kAvx512Bf16Kernels,
                                            &cpu::kAmxKernels};

// Linux hands out the tile registers on request, and may refuse.
bool amx_is_usable() {
  constexpr unsigned kAmxBf16 = 1 << 22, kAmxTile = 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16) && (edx & kAmxTile) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Level vector_level() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return kAvx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? kAvx512Bf16 : kAvx512;
}

#else

constexpr const cpu::Kernels* kKernels[] = {&cpu::kPortableKernels};

bool amx_is_usable() { return false; }
Level vector_level() { return kPortable; }

#endif

// Permission for AMX is only asked for once a call could use it.
Level best_level(Level limit) {
  static const Level vectors = vector_level();
  if (limit < kAmx || vectors < kAvx512Bf16) return std::min(limit, vectors);
  static const bool amx = amx_is_usable();
  return amx ? kAmx : vectors;
}

Level allowed_level(const Flags& flags) {
  if (flags.cpu_isa.empty()) return kAmx;
  const auto found = std::find(std::begin(kLevelNames), std::end(kLevelNames), flags.cpu_isa);
  if (found != std::end(kLevelNames)) return static_cast<Level>(found - std::begin(kLevelNames));
  throw std::invalid_argument("NVTE_CPU_ISA is " + quote(flags.cpu_isa) +
                              ", expected portable, avx2, avx512, avx512_bf16 or amx");
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(bool bf16_products) : bf16_products_(bf16_products) {}

  Needs takes(const Problem&) const override {
    return kNeedFp32 | kNeedEmptyTensors | kNeedLengths | kNeedPaddingMask | kNeedPages |
           kNeedWindow | kNeedMask | kNeedTiledMask | kNeedPreScaleBias | kNeedPostScaleBias |
           kNeedAlibi | kNeedSoftcap | kNeedSinks | kNeedDropout | kNeedMaxLogit |
           kNeedLseGradient | kNeedDeterminism;
  }

  Plan plan(const Call& call) const override {
    Plan plan{refusals(call), "", 0};
    if (!plan.refusals.empty()) return plan;
    plan.kernel = call.pass == NVTE_ATTN_FORWARD ? "cpu_fwd_" : "cpu_bwd_";
    plan.kernel += kLevelNames[level(call)];
    const cpu::PassKernel& chosen = kernel(call);
    plan.workspace_bytes = chosen.workspace_bytes(call.problem, chosen.tiling);
    return plan;
  }

  void launch(const Call& call, void* workspace, void*) const override {
    const cpu::PassKernel& chosen = kernel(call);
    chosen.run(call.problem, chosen.tiling, workspace);
  }

  void write_dropout_mask(const Call& call, uint8_t* keep, void*) const override {
    kKernels[level(call)]->write_dropout_mask(call.problem, keep);
  }

 private:
  std::vector<std::string> refusals(const Call& call) const {
    const Level allowed = allowed_level(call.flags);
    std::vector<std::string> reasons;
    if (!bf16_products_) return reasons;
    if (call.problem.dtype != kNVTEBFloat16) {
      reasons.push_back(std::string("takes only bf16 on the CPU, and the inputs are ") +
                        dtype_name(call.problem.dtype));
    }
    if (best_level(kAvx512Bf16) < kAvx512Bf16) {
      reasons.push_back("needs a processor with AVX-512 BF16");
    }
    if (allowed < kAvx512Bf16) {
      reasons.push_back("NVTE_CPU_ISA=" + call.flags.cpu_isa +
                        " rules out bf16 instructions; unset it, or set it to avx512_bf16 or amx");
    }
    return reasons;
  }

  Level level(const Call& call) const {
    return best_level(std::min(allowed_level(call.flags), bf16_products_ ? kAmx : kAvx512));
  }

  const cpu::PassKernel& kernel(const Call& call) const {
    const cpu::Kernels& kernels = *kKernels[level(call)];
    return call.pass == NVTE_ATTN_FORWARD ? kernels.forward : kernels.backward;
  }

  const bool bf16_products_;
};

}  // namespace

const Backend& ck_v2_cpu_backend() {
  static const CpuBackend backend(false);
  return backend;
}

const Backend& ck_v3_cpu_backend() {
  static const CpuBackend backend(true);
  return backend;
}

}  // namespace te_rocm
