// Reads declarations and statements, giving each register a slot and each variable an address.
#include <algorithm>
#include <cctype>
#include <cstring>

#include "common/fault.h"
#include "hopper/ptx/mnemonic.h"
#include "hopper/ptx/program.h"
#include "hopper/ptx/tokens.h"

namespace emulator::hopper {
namespace {

template <typename Value>
using Names = std::map<std::string_view, Value>;

struct Variable {
  std::string_view name;
  u32 alignment = 0, element_bytes = 0;
  u32 bytes = 0;  // 0 if the size is left open

  // Puts it at `end` or after, and moves that on.
  u32 place(u32& end) const {
    const u32 address = (end + alignment - 1) / alignment * alignment;
    end = address + bytes;
    return address;
  }
};

// What follows the state space.
Variable read_variable(Tokens& tokens) {
  Variable variable;
  for (bool is_pointer = false; tokens.peek().starts_with('.');) {
    const std::string_view word = tokens.next().substr(1);
    is_pointer |= word == "ptr";
    if (word == "align") {
      const u32 alignment = tokens.number();
      if (!is_pointer) variable.alignment = alignment;
    } else if (const int bytes = bytes_of_type(word)) {
      variable.bytes = variable.element_bytes = bytes;
    }
  }
  variable.name = tokens.next();
  if (!variable.bytes) throw Fault("unknown type of " + std::string(variable.name));
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  for (; tokens.accept("["); tokens.expect("]"))
    variable.bytes *= tokens.peek() == "]" ? 0 : tokens.number();
  return variable;
}

struct ModuleNames {
  Names<u64> addresses;
  Names<Variable> shared;  // Each kernel places those that it uses.
};

class KernelParser {
 public:
  KernelParser(Tokens& tokens, const ModuleNames& outer, Kernel& kernel)
      : tokens_(tokens), names_(outer), kernel_(kernel), scopes_(1) {
    for (const char* name : kSpecialRegisters) scopes_[0].registers[name] = allocate(false);
    scopes_[0].registers["_"] = allocate(false);
    dynamic_shared_ = allocate(true, 0);
  }

  void read() {
    read_header();
    do {
      read_statement();
    } while (scope_ != 0);
    for (const Branch& branch : branches_) resolve(branch);
    u32 end = kernel_.static_shared_end;
    kernel_.dynamic_shared_start = Variable{.alignment = dynamic_alignment_}.place(end);
    kernel_.initial_slots[dynamic_shared_.slot] = kernel_.dynamic_shared_start;
  }

 private:
  struct Scope {
    int parent = -1;
    Names<Register> registers;
    Names<bool> families;  // such as %r<9>, and whether they are wide
    Names<int> labels;
  };

  struct Branch {
    size_t instruction;
    int scope;
    std::string_view label;
  };

  void read_header() {
    kernel_.name = tokens_.next();
    for (tokens_.expect("("); !tokens_.accept(")"); tokens_.accept(",")) {
      tokens_.expect(".param");
      const Variable parameter = read_variable(tokens_);
      const u32 offset = parameter.place(kernel_.parameter_bytes);
      names_.addresses[parameter.name] = offset;
      kernel_.parameters.push_back({offset, parameter.bytes});
    }
    while (tokens_.peek() != "{") {
      const std::string_view directive = tokens_.next();
      if (directive.find("cluster") != directive.npos) throw Fault("clusters are not modelled");
      if (directive != ".maxntid" && directive != ".reqntid") continue;
      u32 threads = tokens_.number();
      while (tokens_.accept(",")) threads *= tokens_.number();
      (directive == ".maxntid" ? kernel_.most_threads : kernel_.required_threads) = threads;
    }
  }

  void read_statement() {
    if (tokens_.accept("{")) {
      scopes_.push_back({.parent = scope_});
      scope_ = scopes_.size() - 1;
    } else if (tokens_.accept("}")) {
      scope_ = scopes_[scope_].parent;
    } else if (tokens_.peek() == ".loc") {
      tokens_.skip_line();
    } else if (tokens_.peek() == ".param") {
      read_call();
    } else if (tokens_.peek().starts_with('.')) {
      read_declaration(tokens_.next());
      tokens_.skip_past(";");
    } else if (Tokens ahead = tokens_; ahead.next(), ahead.accept(":")) {
      scopes_[scope_].labels[tokens_.peek()] = kernel_.instructions.size();
      tokens_ = ahead;
    } else {
      read_instruction();
    }
  }

  // From its parameters to the end of their scope. The only function there is fails an assertion.
  void read_call() {
    Instruction& call = kernel_.instructions.emplace_back();
    call.line = tokens_.line();
    bool is_assertion = false;
    while (tokens_.peek() != "}") is_assertion |= tokens_.next() == "__assertfail";
    call.text = is_assertion ? "a failed assertion" : "a call of a function";
    read_mnemonic(is_assertion ? "trap" : "call", call);
  }

  void read_declaration(std::string_view directive) {
    if (directive.starts_with(".reg")) {
      const bool is_wide = (directive == ".reg" ? tokens_.next() : directive).ends_with("64");
      do {
        const std::string_view name = tokens_.next();
        if (tokens_.accept("<")) {
          scopes_[scope_].families[name] = is_wide;
          tokens_.skip_past(">");
        } else {
          scopes_[scope_].registers[name] = allocate(is_wide);
        }
      } while (tokens_.accept(","));
    } else if (directive == ".shared" || directive == ".local") {
      const Variable variable = read_variable(tokens_);
      names_.addresses[variable.name] =
          variable.place(directive == ".local" ? kernel_.local_bytes : kernel_.static_shared_end);
    }
  }

  void read_instruction() {
    const char* const start = tokens_.peek().data();
    const int line = tokens_.line();
    const Operand guard = tokens_.accept("@") ? read_operand() : Operand{};
    const std::string_view mnemonic = tokens_.next();
    const auto [known, is_new] = mnemonics_.try_emplace(mnemonic);
    if (is_new) read_mnemonic(mnemonic, known->second);

    Instruction& instruction = kernel_.instructions.emplace_back(known->second);
    instruction.guard = guard;
    instruction.line = line;
    try {
      if (instruction.name == "bra")
        branches_.push_back({kernel_.instructions.size() - 1, scope_, tokens_.next()});
      for (; tokens_.peek() != ";"; tokens_.accept(","))
        instruction.operands.push_back(read_operand());
    } catch (const Fault& fault) {
      if (instruction.complaint.empty()) instruction.complaint = fault.what();
      while (tokens_.peek() != ";") tokens_.next();
    }
    instruction.text = abridged({start, tokens_.next().data()});
  }

  static std::string abridged(std::string_view statement) {
    constexpr size_t kLongest = 120;
    std::string text;
    for (const char letter : statement) {
      if (!std::isspace(letter) || !text.ends_with(' '))
        text += std::isspace(letter) ? ' ' : letter;
    }
    return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
  }

  Operand read_operand() {
    Operand operand{.is_negated = tokens_.accept("!")};
    int depth = 0;
    do {
      while (tokens_.accept("[") || tokens_.accept("{")) ++depth;
      operand.registers.push_back(read_register());
      if (depth > 0 && tokens_.accept("+")) operand.offset = tokens_.number();
      while (depth > 0 && (tokens_.accept("]") || tokens_.accept("}"))) --depth;
    } while (tokens_.accept(depth > 0 ? "," : "|"));
    return operand;
  }

  Register read_register() {
    if (tokens_.peek() == "-" || std::isdigit(tokens_.peek()[0])) return constant(tokens_.number());
    const std::string_view name = tokens_.next();
    const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int index = scope_; index >= 0; index = scopes_[index].parent) {
      Scope& scope = scopes_[index];
      if (scope.registers.contains(name)) return scope.registers[name];
      if (family != name && scope.families.contains(family))
        return scope.registers[name] = allocate(scope.families[family]);
    }
    return address_of(name);
  }

  Register address_of(std::string_view name) {
    if (!names_.addresses.contains(name)) {
      if (!names_.shared.contains(name)) throw Fault("unknown operand " + std::string(name));
      const Variable& variable = names_.shared[name];
      if (variable.bytes == 0) {
        dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
        return dynamic_shared_;
      }
      names_.addresses[name] = variable.place(kernel_.static_shared_end);
    }
    return constant(names_.addresses[name]);
  }

  Register constant(u64 value) {
    if (!constants_.contains(value)) constants_[value] = allocate(true, value);
    return constants_[value];
  }

  Register allocate(bool is_wide, u64 value = u64{kPoison} << 32 | kPoison) {
    const Register allocated{static_cast<u32>(kernel_.initial_slots.size()), is_wide};
    kernel_.initial_slots.push_back(value);
    if (is_wide) kernel_.initial_slots.push_back(value >> 32);
    return allocated;
  }

  void resolve(const Branch& branch) {
    int scope = branch.scope;
    while (scope >= 0 && !scopes_[scope].labels.contains(branch.label))
      scope = scopes_[scope].parent;
    if (scope < 0) throw Fault("there is no label " + std::string(branch.label));
    kernel_.instructions[branch.instruction].target = scopes_[scope].labels[branch.label];
  }

  Tokens& tokens_;
  ModuleNames names_;
  Kernel& kernel_;
  std::vector<Scope> scopes_;
  int scope_ = 0;
  std::vector<Branch> branches_;
  std::map<u64, Register> constants_;
  Names<Instruction> mnemonics_;
  Register dynamic_shared_;  // Its address is known once all static variables have theirs.
  u32 dynamic_alignment_ = 16;
};

void read_global(Tokens& tokens, ModuleNames& names, Module& module) {
  const Variable variable = read_variable(tokens);
  std::vector<std::byte>& bytes = module.variables.emplace_back(variable.bytes);
  names.addresses[variable.name] = reinterpret_cast<u64>(bytes.data());
  if (!tokens.accept("=")) return;
  tokens.accept("{");
  size_t offset = 0;
  do {
    const u64 value = tokens.number();
    std::memcpy(&bytes.at(offset), &value, variable.element_bytes);
    offset += variable.element_bytes;
  } while (tokens.accept(","));
}

// Functions are not run.
void skip_function(Tokens& tokens) {
  for (int depth = 0;;) {
    const std::string_view token = tokens.next();
    depth += (token == "{") - (token == "}");
    if (depth == 0 && (token == "}" || token == ";")) return;
  }
}

}  // namespace

Module parse(std::string_view ptx) {
  Module module;
  ModuleNames names;
  Tokens tokens(ptx);
  try {
    while (!tokens.peek().empty()) {
      const std::string_view directive = tokens.next();
      if (directive == ".entry") {
        KernelParser(tokens, names, module.kernels.emplace_back()).read();
      } else if (directive == ".func") {
        skip_function(tokens);
      } else if (directive == ".global" || directive == ".const") {
        read_global(tokens, names, module);
      } else if (directive == ".shared") {
        const Variable variable = read_variable(tokens);
        names.shared[variable.name] = variable;
      }
    }
  } catch (const Fault& fault) {
    throw Fault("PTX line " + std::to_string(tokens.line()) + ": " + fault.what());
  }
  return module;
}

}  // namespace emulator::hopper
