// Scalar loads, and the loads, stores and atomics of the global, buffer and scratch spaces.
#include "common/fault.h"
#include "isa/opcodes.h"
#include "isa/transfer.h"

namespace emulator {
namespace {

// Where each lane's word lies. Null for an inactive lane, or one that a buffer's range check drops.
using Places = Lanes<std::byte*>;
// `address` is the first of the operands that make up the address.
using Locate = Places (*)(const Wave&, const Instruction&, const Operand* address, int word,
                          int bytes);

// One buffer usually holds all that the lanes access, and one check then does for them all.
Places in_live_buffers(const Wave& wave, u64 lanes, const Lanes<u64>& addresses, int bytes) {
  Places places;
  u64 lowest = ~u64{0}, highest = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const u64 if_active = -(lanes >> lane & 1);
    places[lane] = reinterpret_cast<std::byte*>(addresses[lane] & if_active);
    lowest = std::min(lowest, addresses[lane] | ~if_active);
    highest = std::max(highest, addresses[lane] & if_active);
  }
  const LiveBuffers& memory = wave.group->memory;
  if (highest + bytes < highest || !memory.holds(lowest, highest + bytes - lowest)) {
    for_each_lane(lanes, [&](int lane) { memory.at(addresses[lane], bytes); });
  }
  return places;
}

// A 64-bit address in each lane, or a 32-bit offset from a scalar base.
Places locate_global(const Wave& wave, const Instruction& instruction, const Operand* address,
                     int word, int bytes) {
  const Operand& base = instruction.operands.back();
  const u64 start = wave.scalar(base, 64) + instruction.offset + 4 * word;
  const Lanes<u32> low = wave.word(*address);
  const Lanes<u32> high = base.kind == Operand::kOff ? wave.word(*address, 1) : Lanes<u32>{};
  const auto addresses =
      per_lane([&](int lane) { return start + (low[lane] | u64{high[lane]} << 32); });
  return in_live_buffers(wave, wave.exec(), addresses, bytes);
}

Places locate_scratch(const Wave& wave, const Instruction& instruction, const Operand* address,
                      int word, int bytes) {
  const u32 start = wave.scalar(instruction.operands.back()) + instruction.offset + 4 * word;
  const Lanes<u32> offsets = wave.word(*address);
  const size_t bytes_per_lane = wave.scratch.size() / kLanes;
  Places places{};
  for_each_lane(wave.exec(), [&](int lane) {
    const size_t offset = start + offsets[lane];
    if (offset + bytes > bytes_per_lane) throw Fault("the access is outside the lane's scratch");
    places[lane] = &wave.scratch[lane * bytes_per_lane + offset];
  });
  return places;
}

struct BufferDescriptor {
  explicit BufferDescriptor(const u32* words)
      : base(words[0] | u64{words[1] & 0xffff} << 32),
        stride(words[1] >> 16 & 0x3fff),
        records(words[2]),
        is_scratch(bit(words[1], 31)) {
    if (is_scratch != bit(words[3], 23)) {
      throw Fault("swizzling and adding the lane's number are modelled only together, as scratch");
    }
  }

  u64 base, stride, records;
  bool is_scratch;
};

// The range check counts records if there is an index and a stride, and otherwise bytes.
Places locate_buffer(const Wave& wave, const Instruction& instruction, const Operand*, int word,
                     int bytes) {
  const Operand* last_three = &instruction.operands.back() - 2;
  const BufferDescriptor buffer(&wave.scalars[last_three[1].index]);
  const u64 scalar_offset = wave.scalar(last_three[2]);
  const bool has_index = instruction.has_index_register;
  const Lanes<u32> indices = has_index ? wave.word(last_three[0]) : Lanes<u32>{};
  const Lanes<u32> offsets =
      instruction.has_offset_register ? wave.word(last_three[0], has_index) : Lanes<u32>{};
  const auto offset_of = [&](int lane) {
    return u64{offsets[lane] + instruction.offset} + 4 * word;
  };
  const auto addresses = per_lane([&](int lane) {
    u64 offset = offset_of(lane);
    if (buffer.is_scratch) offset = (offset / 4 * kLanes + lane) * 4 + offset % 4;
    return buffer.base + scalar_offset + static_cast<u32>(indices[lane] * buffer.stride + offset);
  });
  const u64 in_range = lanes_where([&](int lane) {
    if (buffer.is_scratch) return true;
    return has_index && buffer.stride != 0
               ? indices[lane] < buffer.records
               : scalar_offset + offset_of(lane) + bytes <= buffer.records;
  });
  return in_live_buffers(wave, wave.exec() & in_range, addresses, bytes);
}

struct Space {
  std::string name;
  Locate locate;
  Modifiers accepts;
  int data_operand;  // of a store
};

// Lanes land side by side from the address in m0, once the wave waits for them.
void load_to_lds(Wave& wave, const Instruction& instruction, Locate locate, Width width) {
  const u32 start = wave.scalars[kM0] + instruction.offset, pitch = width.bytes > 4 ? 16 : 4;
  LdsTransfer transfer;
  for (int word = 0; word < width.words(); ++word) {
    const Places places =
        locate(wave, instruction, &instruction.operands[0], word, width.bytes_per_word());
    for_each_lane(wave.exec(), [&](int lane) {
      transfer.words.push_back({wave.group->lds_at(start + lane * pitch + 4 * word, 4),
                                places[lane] ? width.load(places[lane]) : 0});
    });
  }
  wave.issue(std::move(transfer));
}

Opcode load(const Space& space, Width width, bool always_to_lds = false) {
  const auto handler = [=, locate = space.locate](Wave& wave, const Instruction& instruction) {
    if (always_to_lds || instruction.has(kToLds)) {
      return load_to_lds(wave, instruction, locate, width);
    }
    // The result may overwrite the address.
    Lanes<u32> words[4];
    for (int word = 0; word < width.words(); ++word) {
      const Places places =
          locate(wave, instruction, &instruction.operands[1], word, width.bytes_per_word());
      words[word] = per_lane([&](int lane) { return places[lane] ? width.load(places[lane]) : 0; });
    }
    for (int word = 0; word < width.words(); ++word) {
      wave.set_word(instruction.operands[0], word, words[word], wave.exec());
    }
    wave.issue();
  };
  return {handler, space.accepts | kToLds};
}

Opcode store(const Space& space, Width width) {
  const auto handler = [=](Wave& wave, const Instruction& instruction) {
    for (int word = 0; word < width.words(); ++word) {
      const Places places =
          space.locate(wave, instruction, &instruction.operands[0], word, width.bytes_per_word());
      const Lanes<u32> values = wave.word(instruction.operands[space.data_operand], word);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (places[lane]) width.store(places[lane], values[lane]);
      }
    }
    wave.issue();
  };
  return {handler, space.accepts};
}

// `expected` is the second data register, which only a compare-and-swap has.
using Update = u32 (*)(u32 old, u32 value, u32 expected);

Opcode atomic(const Space& space, Update update) {
  const auto handler = [=](Wave& wave, const Instruction& instruction) {
    // A buffer atomic returns in its data register, and a global one in an extra first operand.
    const Operand* operands =
        &instruction.operands[instruction.returns_old_value && space.data_operand != 0];
    const Operand& data = operands[space.data_operand];
    const Places places = space.locate(wave, instruction, operands, 0, 4);
    const Lanes<u32> values = wave.word(data), expected = wave.word(data, data.words - 1);
    const Lanes<u32> before = per_lane([&](int lane) -> u32 {
      if (places[lane] == nullptr) return 0;
      const u32 old = Width{4}.load(places[lane]);
      Width{4}.store(places[lane], update(old, values[lane], expected[lane]));
      return old;
    });
    if (instruction.returns_old_value) {
      wave.set_word(instruction.operands[0], 0, before, wave.exec());
    }
    wave.issue();
  };
  return {handler, space.accepts};
}

template <f32 (*widen)(u16), u32 (*narrow)(f32)>
u32 add_halves(u32 a, u32 b, u32) {
  return pack(narrow(widen(a) + widen(b)), narrow(widen(a >> 16) + widen(b >> 16)));
}

void scalar_load(Wave& wave, const Instruction& instruction) {
  const Operand& result = instruction.operands[0];
  const Operand& offset = instruction.source(1);
  const u64 address =
      wave.scalar(instruction.source(0)) + wave.scalar(offset, 64) + instruction.offset;
  const size_t bytes = 4 * result.words;
  std::memcpy(&wave.scalars[result.index], wave.group->memory.at(address & ~u64{3}, bytes), bytes);
}

}  // namespace

void add_memory(OpcodeTable& table) {
  for (const std::string count : {"", "x2", "x4", "x8", "x16"}) {
    table.add("s_load_dword" + count, {scalar_load, kOffset | kCachePolicy});
  }

  const Space global{"global", locate_global, kOffset | kCachePolicy, 1};
  const Space scratch{"scratch", locate_scratch, kOffset | kCachePolicy, 1};
  const Space buffer{"buffer", locate_buffer, kOffset | kCachePolicy | kBufferAddress, 0};
  const std::pair<const char*, Width> words[] = {
      {"dword", {4}}, {"dwordx2", {8}}, {"dwordx3", {12}}, {"dwordx4", {16}}};
  const std::pair<const char*, Width> narrow_loads[] = {
      {"ubyte", {1}}, {"sbyte", {1, true}}, {"ushort", {2}}, {"sshort", {2, true}}};
  const std::pair<const char*, Width> narrow_stores[] = {
      {"byte", {1}}, {"short", {2}}, {"byte_d16_hi", kHighByte}, {"short_d16_hi", kHighHalf}};
  for (const Space& space : {global, scratch, buffer}) {
    const std::string loads = space.name + "_load_", stores = space.name + "_store_";
    for (const auto& [name, width] : words) table.add(loads + name, load(space, width));
    for (const auto& [name, width] : narrow_loads) table.add(loads + name, load(space, width));
    for (const auto& [name, width] : words) table.add(stores + name, store(space, width));
    for (const auto& [name, width] : narrow_stores) table.add(stores + name, store(space, width));
  }
  for (const auto& [name, width] : words) {
    table.add(std::string("global_load_lds_") + name, load(global, width, true));
  }

  const std::pair<const char*, Update> updates[] = {
      {"add", [](u32 old, u32 value, u32) { return old + value; }},
      {"smax", [](u32 old, u32 value, u32) { return u32(std::max(i32(old), i32(value))); }},
      {"cmpswap", [](u32 old, u32 value, u32 expected) { return old == expected ? value : old; }},
      {"add_f32", [](u32 old, u32 value, u32) { return bits_of(as_f32(old) + as_f32(value)); }},
      {"pk_add_f16", add_halves<from_f16, to_f16>},
      {"pk_add_bf16", add_halves<from_bf16, to_bf16>}};
  for (const Space& space : {global, buffer}) {
    for (const auto& [name, update] : updates) {
      table.add(space.name + "_atomic_" + name, atomic(space, update));
    }
  }
}

}  // namespace emulator
