#include "device/code_object.h"

#include <elf.h>

#include <algorithm>
#include <cstring>

#include "common/fault.h"
#include "device/disassembler.h"
#include "device/metadata.h"

namespace emulator {
namespace {

template <typename T>
std::span<const T> table_at(const char* elf, uint64_t offset, size_t count) {
  return {reinterpret_cast<const T*>(elf + offset), count};
}

const Elf64_Ehdr& header_of(const char* elf) { return table_at<Elf64_Ehdr>(elf, 0, 1)[0]; }

std::span<const Elf64_Shdr> sections_of(const char* elf) {
  return table_at<Elf64_Shdr>(elf, header_of(elf).e_shoff, header_of(elf).e_shnum);
}

Kernel kernel_of(const Metadata& entry) {
  Kernel kernel{.name = std::string(entry[".name"].text),
                .argument_bytes = entry[".kernarg_segment_size"].number,
                .max_threads = entry[".max_flat_workgroup_size"].number};
  for (const Metadata& each : entry[".args"].items) {
    kernel.arguments.push_back(
        {std::string(each[".value_kind"].text), each[".offset"].number, each[".size"].number});
  }
  return kernel;
}

}  // namespace

CodeObject::CodeObject(const void* image) {
  const char* elf = static_cast<const char*>(image);
  if (std::strncmp(elf, ELFMAG, SELFMAG) != 0 || header_of(elf).e_machine != EM_AMDGPU) {
    throw Fault("the image is not an AMDGPU code object");
  }
  const Elf64_Ehdr& header = header_of(elf);
  machine_ = header.e_flags & 0xff;
  for (const Elf64_Phdr& segment : table_at<Elf64_Phdr>(elf, header.e_phoff, header.e_phnum)) {
    if (segment.p_type != PT_LOAD) continue;
    segments_.resize(std::max(segments_.size(), segment.p_vaddr + segment.p_memsz));
    std::memcpy(&segments_[segment.p_vaddr], elf + segment.p_offset, segment.p_filesz);
  }
  for (const Elf64_Shdr& section : sections_of(elf)) {
    if (section.sh_type == SHT_NOTE) read_notes({elf + section.sh_offset, section.sh_size});
    if ((section.sh_flags & SHF_EXECINSTR) == 0) continue;
    if (!code_.empty()) throw Fault("a second section of code is not modelled");
    code_ = {&segments_.at(section.sh_addr), section.sh_size};
  }
  by_word_.resize(code_.size() / 4);
  read_descriptors(elf);
}

void CodeObject::read_notes(std::string_view notes) {
  constexpr uint32_t kMetadataNote = 32;
  const auto padded = [](size_t bytes) { return (bytes + 3) / 4 * 4; };
  for (size_t at = 0; at + sizeof(Elf64_Nhdr) <= notes.size();) {
    const Elf64_Nhdr& note = table_at<Elf64_Nhdr>(notes.data(), at, 1)[0];
    at += sizeof(note) + padded(note.n_namesz);
    std::string_view contents = notes.substr(at, note.n_descsz);
    at += padded(note.n_descsz);
    if (note.n_type != kMetadataNote) continue;
    const Metadata metadata = take_metadata(contents);
    for (const Metadata& each : metadata["amdhsa.kernels"].items) {
      kernels_.push_back(kernel_of(each));
    }
  }
}

void CodeObject::read_descriptors(const char* elf) {
  const auto sections = sections_of(elf);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == SHT_RELA) throw Fault("relocations are not modelled");
    if (section.sh_type != SHT_DYNSYM) continue;
    const char* names = elf + sections[section.sh_link].sh_offset;
    for (const Elf64_Sym& symbol :
         table_at<Elf64_Sym>(elf, section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      for (Kernel& kernel : kernels_) {
        if (kernel.name + ".kd" != names + symbol.st_name) continue;
        std::memcpy(&kernel.descriptor, &segments_.at(symbol.st_value), sizeof(KernelDescriptor));
        kernel.entry = base() + symbol.st_value + kernel.descriptor.entry_offset;
        kernel.code = this;
      }
    }
  }
}

const Kernel* CodeObject::find(const std::string& name) const {
  const auto found = std::ranges::find(kernels_, name, &Kernel::name);
  return found == kernels_.end() || found->code == nullptr ? nullptr : &*found;
}

const std::pmr::deque<Instruction>& CodeObject::every_instruction() const {
  for (uint64_t next = start_of_code(); next < start_of_code() + code_.size();) {
    next = at(next).next_address;
  }
  return instructions_;
}

const Instruction& CodeObject::decode_at(uint64_t address) const {
  const uint64_t offset = address - start_of_code();
  const auto [text, bytes] =
      offset < code_.size() ? disassemble(machine_, code_.subspan(offset)) : Disassembly{};
  if (bytes == 0) throw Fault("no instruction starts at " + hex(address - base()));
  uint32_t first_word;
  std::memcpy(&first_word, &code_[offset], sizeof(first_word));
  Instruction& instruction = instructions_.emplace_back(decode(text, first_word));
  instruction.address = address - base();
  instruction.next_address = address + bytes;
  by_word_.at(offset / 4) = &instruction;
  return instruction;
}

}  // namespace emulator
