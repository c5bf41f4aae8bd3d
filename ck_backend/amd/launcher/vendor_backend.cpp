#include "vendor_backend.h"

#include "core/routes.h"

namespace te_rocm::amd {
namespace {

bool is_left_to_aotriton(const Call& call) {
  return call.pass == NVTE_ATTN_FORWARD && is_decoding(call.problem) &&
         !exclusion(NVTE_ATTN_AOTRITON, call) &&
         !routes_of(NVTE_ATTN_AOTRITON, call.problem).all.empty();
}

}  // namespace

void VendorSteps::add(const Image& image, const Grid& grid, int threads,
                      std::vector<uint64_t> arguments) {
  if (image.argument_bytes != 0 && image.argument_bytes != arguments.size() * sizeof(uint64_t)) {
    throw Refusal(concat(image.name, " takes ", image.argument_bytes,
                         " bytes of arguments, expected ", arguments.size() * sizeof(uint64_t),
                         "; reinstall without NVTE_AITER_PATH"));
  }
  add_launch(image.name, image, grid, threads, 0, std::move(arguments));
}

VendorSteps VendorBackend::no_steps(const Call& call, void* workspace) const {
  const int device = call.problem.device_index;
  return VendorSteps(Catalog::for_backend(name_, device), device, workspace);
}

std::string VendorBackend::absence(const Call& call) const {
  try {
    Catalog::for_backend(name_, call.problem.device_index);
    return {};
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
}

Plan VendorBackend::plan(const Call& call) const {
  Reasons reasons;
  check_shared_features(call.problem, reasons);
  reasons.refuse_if(is_left_to_aotriton(call),
                    "leaves a decoding step to aotriton, which splits its keys over the GPU");
  check_features(call, reasons);
  if (reasons.empty()) check_layouts(call.problem, reasons);
  try {
    VendorSteps steps = no_steps(call, nullptr);
    if (reasons.empty()) add_steps(call, readable_operands(call.problem, steps), steps);
    return {std::move(reasons), std::move(steps.kernel), steps.workspace_bytes()};
  } catch (const Refusal& refusal) {
    reasons.push_back(refusal.what());
    return {std::move(reasons), {}, 0};
  }
}

void VendorBackend::launch(const Call& call, void* workspace, void* stream) const {
  VendorSteps steps = no_steps(call, workspace);
  add_steps(call, readable_operands(call.problem, steps), steps);
  steps.run(stream);
}

}  // namespace te_rocm::amd
