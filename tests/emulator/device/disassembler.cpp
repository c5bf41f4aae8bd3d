#include "device/disassembler.h"

#include <cstring>
#include <map>

#include "common/fault.h"
#include "device/architecture.h"

// From llvm-c/Disassembler.h and llvm-c/Target.h, which only the development package has.
extern "C" {
void LLVMInitializeAMDGPUTargetInfo();
void LLVMInitializeAMDGPUTargetMC();
void LLVMInitializeAMDGPUDisassembler();
void* LLVMCreateDisasmCPU(const char* triple, const char* cpu, void*, int, void*, void*);
size_t LLVMDisasmInstruction(void* context, const std::byte* code, uint64_t code_bytes, uint64_t pc,
                             char* text, size_t text_bytes);
}

namespace emulator {
namespace {

std::map<uint32_t, void*> create_contexts() {
  LLVMInitializeAMDGPUTargetInfo();
  LLVMInitializeAMDGPUTargetMC();
  LLVMInitializeAMDGPUDisassembler();
  std::map<uint32_t, void*> contexts;
  for (const Architecture* each : {&kGfx90a, &kGfx942, &kGfx950}) {
    contexts[each->elf_machine] =
        LLVMCreateDisasmCPU("amdgcn-amd-amdhsa", each->name, nullptr, 0, nullptr, nullptr);
  }
  return contexts;
}

}  // namespace

Disassembly disassemble(uint32_t elf_machine, std::span<const std::byte> code) {
  static const std::map<uint32_t, void*> contexts = create_contexts();
  const auto found = contexts.find(elf_machine);
  if (found == contexts.end()) throw Fault("the image's architecture is not modelled");
  char text[256] = {};
  const size_t bytes =
      LLVMDisasmInstruction(found->second, code.data(), code.size(), 0, text, sizeof(text));
  return {text + std::strspn(text, " \t"), bytes};
}

}  // namespace emulator
