// The kernel of one instance, which it takes from the bitcode of several. The build defines TE_*.
#include "forward_arguments.h"

using namespace te_rocm::amd;

extern "C" {

// The settings that AMD's device libraries expect to be linked with.
__attribute__((constant)) extern const int __oclc_ABI_version = 500;
__attribute__((constant)) extern const int __oclc_ISA_version = TE_ISA_VERSION;
__attribute__((constant)) extern const bool __oclc_wavefrontsize64 = true;
__attribute__((constant)) extern const bool __oclc_daz_opt = true;
__attribute__((constant)) extern const bool __oclc_finite_only_opt = false;
__attribute__((constant)) extern const bool __oclc_unsafe_math_opt = false;
__attribute__((constant)) extern const bool __oclc_correctly_rounded_sqrt32 = true;

__attribute__((device)) void TE_INSTANCE(const TE_ARGUMENTS& call);

__attribute__((global, amdgpu_flat_work_group_size(1, 256),
               amdgpu_waves_per_eu(TE_BLOCKS_PER_CU))) void
TE_ENTRY(const TE_ARGUMENTS call) {
  TE_INSTANCE(call);
}
}
