#include <algorithm>
#include <cstdlib>
#include <map>

#include "common/fault.h"
#include "device/instruction.h"
#include "isa/opcodes.h"

namespace emulator {
namespace {

using std::string_view;

[[noreturn]] void reject(const char* what, string_view token) {
  throw Fault(std::string("unknown ") + what + " '" + std::string(token) + "'");
}

int64_t number(string_view token) {
  const std::string text(token);
  char* end = nullptr;
  const int64_t value = std::strtoull(text.c_str(), &end, 0);
  if (text.empty() || *end != '\0') reject("number", token);
  return value;
}

// Splits at the spaces and commas that are outside brackets.
std::vector<string_view> split(string_view text) {
  std::vector<string_view> tokens;
  tokens.reserve(8);
  size_t start = 0;
  int depth = 0;
  for (size_t at = 0; at <= text.size(); ++at) {
    const char next = at < text.size() ? text[at] : ' ';
    depth += (next == '[' || next == '(') - (next == ']' || next == ')');
    if (depth > 0 || (next != ' ' && next != ',')) continue;
    if (at > start) tokens.push_back(text.substr(start, at - start));
    start = at + 1;
  }
  return tokens;
}

bool unwrap(string_view& token, string_view opening, string_view closing) {
  if (!token.starts_with(opening) || !token.ends_with(closing)) return false;
  token = token.substr(opening.size(), token.size() - opening.size() - closing.size());
  return true;
}

// "[1,0,1]" as a number with `bits` bits an entry, the first one lowest.
unsigned packed_list(string_view list, int bits = 1) {
  if (!unwrap(list, "[", "]")) reject("list", list);
  unsigned packed = 0, shift = 0;
  for (const string_view entry : split(list)) {
    packed |= number(entry) << shift;
    shift += bits;
  }
  return packed;
}

Operand parse_operand(string_view token) {
  static const std::map<string_view, std::pair<int, int>> kSpecial = {
      {"vcc", {kVcc, 2}},
      {"vcc_lo", {kVcc, 1}},
      {"vcc_hi", {kVcc + 1, 1}},
      {"exec", {kExec, 2}},
      {"exec_lo", {kExec, 1}},
      {"exec_hi", {kExec + 1, 1}},
      {"flat_scratch_lo", {kFlatScratch, 1}},
      {"flat_scratch_hi", {kFlatScratch + 1, 1}},
      {"m0", {kM0, 1}}};
  Operand operand;
  if (token == "off") return operand;
  operand.sign_extend = unwrap(token, "sext(", ")");
  operand.negate = unwrap(token, "neg(", ")") ||
                   (token.size() > 1 && !std::isdigit(token[1]) && unwrap(token, "-", ""));
  operand.absolute = unwrap(token, "|", "|");
  unwrap(token, "lit(", ")");

  if (const auto special = kSpecial.find(token); special != kSpecial.end()) {
    operand.kind = Operand::kScalar;
    std::tie(operand.index, operand.words) = special->second;
  } else if (token.size() > 1 && string_view("sva").find(token[0]) != string_view::npos &&
             (token[1] == '[' || std::isdigit(token[1]))) {
    string_view range = token.substr(1);
    unwrap(range, "[", "]");
    const int first = number(range.substr(0, range.find(':')));
    operand.kind = token[0] == 's' ? Operand::kScalar : Operand::kVector;
    operand.index = first + (token[0] == 'a' ? kFirstAccumulator : 0);
    operand.words = number(range.substr(range.find(':') + 1)) - first + 1;
  } else if (token[0] != '-' && !std::isdigit(token[0])) {
    reject("operand", token);
  } else if (token.find('.') != string_view::npos) {
    operand.kind = Operand::kReal;
    operand.real = std::stod(std::string(token));
  } else {
    operand.kind = Operand::kInteger;
    operand.integer = number(token);
  }
  return operand;
}

Field parse_field(string_view name) {
  if (name == "DWORD") return {};
  if (unwrap(name, "WORD_", "")) return {16 * static_cast<int>(number(name)), 16};
  if (unwrap(name, "BYTE_", "")) return {8 * static_cast<int>(number(name)), 8};
  reject("field", name);
}

// For each DPP pattern, the lane that `lane` reads. A row has 16 lanes.
const std::map<string_view, int (*)(int lane, int n)> kDppPatterns = {
    {"quad_perm", [](int lane, int n) { return (lane & ~3) | (n >> 2 * (lane & 3) & 3); }},
    {"row_shl", [](int lane, int n) { return lane % 16 + n < 16 ? lane + n : Dpp::kNoLane; }},
    {"row_shr", [](int lane, int n) { return lane % 16 >= n ? lane - n : Dpp::kNoLane; }},
    {"row_ror", [](int lane, int n) { return (lane & ~15) | ((lane - n) & 15); }},
    {"row_mirror", [](int lane, int) { return lane ^ 15; }},
    {"row_half_mirror", [](int lane, int) { return lane ^ 7; }},
    {"row_newbcast", [](int lane, int n) { return (lane & ~15) | n; }},
    {"row_bcast", [](int lane, int n) { return lane > n ? (lane & ~n) - 1 : Dpp::kNoLane; }},
    {"wave_shl", [](int lane, int) { return lane + 1 < kLanes ? lane + 1 : Dpp::kNoLane; }},
    {"wave_shr", [](int lane, int) { return lane > 0 ? lane - 1 : Dpp::kNoLane; }},
};

struct Modifier {
  Modifiers group;
  void (*apply)(Instruction&, string_view value) = [](Instruction&, string_view) {};
};

Instruction::Unused parse_unused(string_view name) {
  if (name == "UNUSED_PAD") return Instruction::kPad;
  if (name == "UNUSED_SEXT") return Instruction::kSignExtend;
  if (name == "UNUSED_PRESERVE") return Instruction::kPreserve;
  reject("dst_unused", name);
}

#define SETS(statement) [](Instruction& in, [[maybe_unused]] string_view value) { statement; }
const std::map<string_view, Modifier> kModifiers = {
    {"row_mask", {kDpp, SETS(in.dpp.row_mask = number(value))}},
    {"bank_mask", {kDpp, SETS(in.dpp.bank_mask = number(value))}},
    {"bound_ctrl", {kDpp, SETS(in.dpp.zero_if_missing = true)}},
    {"dst_sel", {kSdwa, SETS(in.operands.at(0).field = parse_field(value))}},
    {"dst_unused", {kSdwa, SETS(in.unused_bits = parse_unused(value))}},
    {"src0_sel", {kSdwa, SETS(in.operands.at(in.first_source).field = parse_field(value))}},
    {"src1_sel", {kSdwa, SETS(in.operands.at(in.first_source + 1).field = parse_field(value))}},
    {"clamp", {kClamp}},
    {"op_sel", {kOpSel, SETS(in.op_sel = packed_list(value))}},
    {"op_sel_hi", {kPacked, SETS(in.op_sel_hi = packed_list(value))}},
    {"neg_lo", {kPacked, SETS(in.neg_lo = packed_list(value))}},
    {"neg_hi", {kPacked, SETS(in.neg_hi = packed_list(value))}},
    {"bitop3", {kTruthTable, SETS(in.truth_table = number(value))}},
    {"cbsz", {kMatrixFormats, SETS(in.matrix_formats[0] = number(value))}},
    {"blgp", {kMatrixFormats, SETS(in.matrix_formats[1] = number(value))}},
    {"offset", {kOffset, SETS(in.offset = number(value))}},
    {"offset0", {kOffsetPair, SETS(in.offset_pair[0] = number(value))}},
    {"offset1", {kOffsetPair, SETS(in.offset_pair[1] = number(value))}},
    {"offen", {kBufferAddress, SETS(in.has_offset_register = true)}},
    {"idxen", {kBufferAddress, SETS(in.has_index_register = true)}},
    {"lds", {kToLds}},
    {"sc0", {kCachePolicy, SETS(in.returns_old_value = true)}},
    {"glc", {kCachePolicy, SETS(in.returns_old_value = true)}},
    {"sc1", {kCachePolicy}},
    {"slc", {kCachePolicy}},
    {"nt", {kCachePolicy}},
};
#undef SETS

void parse_token(Instruction& instruction, string_view token) {
  const string_view name = token.substr(0, token.find(':'));
  const string_view value = token.substr(std::min(name.size() + 1, token.size()));
  if (const auto modifier = kModifiers.find(name); modifier != kModifiers.end()) {
    instruction.modifiers |= modifier->second.group;
    modifier->second.apply(instruction, value);
  } else if (const auto pattern = kDppPatterns.find(name); pattern != kDppPatterns.end()) {
    const int n = value.empty() ? 0 : value[0] == '[' ? packed_list(value, 2) : number(value);
    for (int lane = 0; lane < kLanes; ++lane) {
      instruction.dpp.source_lane[lane] = pattern->second(lane, n);
    }
    instruction.modifiers |= kDpp;
  } else if (value.empty() || name.find('[') != string_view::npos) {
    instruction.operands.push_back(parse_operand(token));
  } else {
    reject("modifier", token);
  }
}

void find_queue(Instruction& instruction, string_view mnemonic) {
  const auto has = [&](string_view part) { return mnemonic.find(part) != string_view::npos; };
  if (mnemonic.starts_with("s_load")) {
    instruction.queue = kScalarQueue;
    instruction.loads_register = true;
  } else if (mnemonic.starts_with("ds_")) {
    instruction.queue = kLdsQueue;
    instruction.loads_register = !has("write");
  } else if (has("_load_") || has("_store_") || has("_atomic_")) {
    instruction.queue = kVectorQueue;
    instruction.loads_register = has("_load_") ? !has("_lds_") && !instruction.has(kToLds)
                                               : has("_atomic_") && instruction.returns_old_value;
  }
}

void summarise_operands(Instruction& instruction) {
  instruction.is_plain = instruction.modifiers == kNone;
  for (const Operand& operand : instruction.operands) {
    if (operand.negate || operand.absolute || operand.field.bits < 32) instruction.is_plain = false;
    for (int word = 0; word < operand.registers(); ++word) {
      instruction.named.add(operand.place_in_set(word));
    }
  }
}

void parse(Instruction& instruction, uint32_t first_word) {
  std::vector<string_view> tokens = split(instruction.text);
  string_view mnemonic = tokens.at(0);
  for (const char* encoding : {"_e32", "_e64", "_dpp", "_sdwa"}) unwrap(mnemonic, "", encoding);
  const Opcode* opcode = nullptr;
  // On integers, clamp makes another operation of it.
  if (std::ranges::count(tokens, "clamp")) opcode = find_opcode(std::string(mnemonic) + " clamp");
  if (opcode != nullptr) std::erase(tokens, "clamp");
  if (opcode == nullptr) opcode = find_opcode(std::string(mnemonic));
  if (opcode == nullptr) reject("instruction", mnemonic);

  instruction.first_source = opcode->form == Form::kTwoResults ? 2 : 1;
  if (opcode->form == Form::kImmediate) {
    instruction.offset = first_word & 0xffff;
    std::erase_if(tokens, [&](string_view token) {
      return token != tokens[0] && (mnemonic.starts_with("s_") || token.starts_with("offset:"));
    });
  }
  instruction.operands.reserve(tokens.size() - 1);
  for (size_t n = 1; n < tokens.size(); ++n) parse_token(instruction, tokens[n]);
  if (opcode->form == Form::kAccumulates) instruction.operands.push_back(instruction.operands[0]);
  if (opcode->form == Form::kWritesHalf) {
    instruction.operands[0].field = {bit(instruction.op_sel, 3) ? 16 : 0, 16};
    instruction.unused_bits = Instruction::kPreserve;
  }
  if ((instruction.modifiers & ~opcode->accepts) != 0) reject("modifier on", mnemonic);
  find_queue(instruction, mnemonic);
  summarise_operands(instruction);
  instruction.opcode = opcode;
}

}  // namespace

Instruction decode(string_view text, uint32_t first_word) {
  Instruction instruction;
  instruction.text = text;
  try {
    parse(instruction, first_word);
  } catch (const Fault& fault) {
    instruction.complaint = fault.what();
  }
  return instruction;
}

}  // namespace emulator
