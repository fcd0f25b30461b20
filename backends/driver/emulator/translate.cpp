// The rewriting of CUDA C++ that translate.h declares.
#include "translate.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

namespace emulator {
namespace {

using std::string;
using Strings = std::vector<string>;

constexpr char SPACES[] = " \t\n";

string trimmed(const string& text) {
  const size_t start = text.find_first_not_of(SPACES);
  return start == string::npos ? "" : text.substr(start, text.find_last_not_of(SPACES) + 1 - start);
}

string replaced(string text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != string::npos; at += to.size()) text.replace(at, from.size(), to);
  return text;
}

bool is_in_name(char letter) { return isalnum(letter) || letter == '_'; }

// The position of the bracket that closes the one at `open`.
size_t closing(const string& text, size_t open) {
  for (int depth = 0; open < text.size(); open++) {
    depth += (text[open] == '(') - (text[open] == ')');
    if (depth == 0) break;
  }
  return open;
}

// The parts between separators that no bracket encloses.
Strings split(const string& text, char separator, const char* opening = "({[", const char* closing = ")}]") {
  Strings parts(1);
  int depth = 0;
  for (const char letter : text) {
    depth += bool(strchr(opening, letter)) - bool(strchr(closing, letter));
    if (letter == separator && depth == 0) {
      parts.emplace_back();
    } else {
      parts.back().push_back(letter);
    }
  }
  std::ranges::transform(parts, parts.begin(), trimmed);
  std::erase(parts, "");
  return parts;
}

// A statement that does not compile, and says why.
string unsupported(const string& what) {
  return "static_assert(sizeof(char) == 0, \"the emulator lacks " + what + "\");";
}

// One `asm` statement, which is translated to calls of include/ptx.h.
class Assembly {
  string code;
  Strings operands;

  // An operand of an instruction as C++. A list of registers becomes several arguments.
  string argument(const string& operand) const {
    string result;
    for (size_t at = 0; at < operand.size(); at++) {
      if (operand[at] == '%' && isdigit(operand[at + 1])) {
        size_t digits;
        const size_t nth = std::stoul(operand.substr(at + 1, 4), &digits);
        result += nth < operands.size() ? operands[nth] : "no_such_operand";
        at += digits;
      } else if (!strchr("[]{}", operand[at])) {
        // The statement's own registers must not hide the variables in its operands.
        if (isalpha(operand[at]) && (at == 0 || !is_in_name(operand[at - 1]))) result += "register_";
        result += operand[at];
      }
    }
    return result;
  }

  // The address of a list of registers, if they are the elements of one array from its start.
  string array_of(const string& list, size_t count) const {
    const Strings registers = split(argument(list), ',');
    const string array = registers[0].substr(1, registers[0].find('[') - 1);
    for (size_t nth = 0; nth < count; nth++) {
      if (registers.size() != count || registers[nth] != "(" + array + "[" + std::to_string(nth) + "])") return "";
    }
    return "&" + registers[0];
  }

  // The opcode is `wgmma.mma_async.sync.aligned.m64nNkK.SUM.A.B`. The operands are the sums, A, B, whether to keep the
  // sums, and then for floats two scales, and for halves whether to transpose any A in shared memory, and B.
  string wgmma(const string& opcode, const Strings& arguments_given) const {
    const Strings parts = split(opcode, '.');
    if (parts.size() != 8 || parts[6] != parts[7] || arguments_given.size() < 4) return unsupported(opcode);
    const size_t columns = std::stoul(parts[4].substr(strlen("m64n")));
    const bool has_registers = arguments_given[1].starts_with('{');
    const string sums = array_of(arguments_given[0], columns / 2);
    const string a_registers = has_registers ? array_of(arguments_given[1], 4) : "nullptr";
    if (sums.empty() || a_registers.empty()) return unsupported("wgmma on registers that are not one array");

    const bool is_half = parts[6].ends_with("16");
    const bool is_b_transposed = is_half && arguments_given.back() == "1";
    Strings immediates(parts[6] == "s8" ? 0 : 2, "1");
    if (is_half && !has_registers) immediates.push_back("0");
    if (is_half) immediates.push_back(is_b_transposed ? "1" : "0");
    if (Strings(arguments_given.begin() + 4, arguments_given.end()) != immediates)
      return unsupported("wgmma with these immediates");

    return "ptx::wgmma_mma_async(ptx::Element::" + parts[6] + ", " + std::to_string(columns) + ", " + sums + ", " +
           a_registers + ", " + (has_registers ? "0" : argument(arguments_given[1])) + ", " +
           argument(arguments_given[2]) + ", " + argument(arguments_given[3]) + ", " + std::to_string(is_b_transposed) +
           ");";
  }

  // `add.s32 %0, %2, 1` becomes `ptx::add_s32((x), (z), 1);`. Labels are added to `labels`.
  string instruction(const string& text, string& labels) const {
    const size_t end = std::min(text.find_first_of(SPACES), text.size());
    const string head = text.substr(0, end);
    const string rest = trimmed(text.substr(end));
    if (head.ends_with(':')) {
      labels += "__label__ " + head.substr(0, end - 1) + "; ";
      return head + " " + instruction(rest, labels);
    }
    if (head.starts_with('@')) return "if (" + argument(head.substr(1)) + ") " + instruction(rest, labels);
    if (head == "bra" || head == "bra.uni") return "goto " + rest + ";";
    if (head == ".reg") {
      return (rest.starts_with(".f32") ? "float" : rest.find("16 ") == 2 ? "unsigned short" : "unsigned") +
             argument(rest.substr(rest.find(' '))) + ";";
    }
    const Strings arguments_given = split(rest, ',');
    if (head.starts_with("wgmma.mma_async")) return wgmma(head, arguments_given);
    string arguments;
    for (const string& operand : arguments_given) {
      if (operand != "_") arguments += (arguments.empty() ? "" : ", ") + argument(operand);
    }
    return "ptx::" + replaced(replaced(replaced(head, "::cta", ""), "::", "_"), ".", "_") + "(" + arguments + ");";
  }

 public:
  // `statement` is what the brackets of `asm` enclose.
  explicit Assembly(const string& statement) {
    size_t at = 0;
    while ((at = statement.find_first_not_of(SPACES, at)) != string::npos && statement[at] == '"') {
      const size_t end = statement.find('"', at + 1);
      code += statement.substr(at + 1, end - at - 1);
      at = end + 1;
    }
    code = trimmed(replaced(replaced(code, "\\n", " "), "\\t", " "));
    if (code.starts_with('{')) code = code.substr(1, code.size() - 2);
    for (; (at = statement.find('(', at)) != string::npos; at += operands.back().size()) {
      operands.push_back(replaced(statement.substr(at, closing(statement, at) + 1 - at), "\n", " "));
    }
  }

  string as_expression() const {
    string labels, body;
    for (const string& text : split(code, ';', "", "")) body += instruction(text, labels) + " ";
    return "({ " + labels + body + "(void)0; })";
  }
};

// Calls `rewrite` with the position of each whole `word` outside comments. It returns the end of the text to replace,
// and its replacement.
string rewrite_each(const string& text, const string& word, auto rewrite) {
  string result;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(word, at)) != string::npos;) {
    const size_t line = text.rfind('\n', at) + 1;
    const bool is_comment = text.substr(line, at - line).find("//") != string::npos;
    if (is_comment || (at > 0 && is_in_name(text[at - 1])) || is_in_name(text[at + word.size()])) {
      at += word.size();
      continue;
    }
    const auto [end, replacement] = rewrite(at);
    result += text.substr(done, at - done) + replacement + string(std::count(&text[at], &text[end], '\n'), '\n');
    done = at = end;
  }
  return result + text.substr(done);
}

// Turns a declaration such as `float a[4], b` into references to variables in shared memory.
string shared_variables(const string& declaration) {
  const Strings declarators = split(declaration, ',');
  const size_t type_end = declarators[0].find_last_of(' ', declarators[0].find('['));
  string result;
  for (const string& each : declarators) {
    const string declarator = result.empty() ? each.substr(type_end + 1) : each;
    const string name = declarator.substr(0, declarator.find('['));
    const string type = name + "_type";
    result += "using " + type + " = " + declarators[0].substr(0, type_end) + declarator.substr(name.size()) + "; ";
    result += "auto& " + name + " = *(" + type + "*)emulator::shared_variable(__COUNTER__, sizeof(" + type + ")); ";
  }
  return result;
}

}  // namespace

string translate(string text) {
  text = rewrite_each(text, "asm", [&](size_t at) {
    const size_t open = text.find('(', at);
    const size_t close = closing(text, open);
    return std::pair(close + 1, Assembly(text.substr(open + 1, close - open - 1)).as_expression());
  });
  const string keyword = "__shared__";
  return rewrite_each(text, keyword, [&](size_t at) {
    const size_t end = text.find(';', at);
    const string declaration = trimmed(text.substr(at + keyword.size(), end - at - keyword.size()));
    const bool is_dynamic = declaration.ends_with("[]");
    return std::pair(end, is_dynamic ? declaration : shared_variables(declaration));
  });
}

string export_kernel(string& text) {
  const string marker = "__global__ void", bounds = "__launch_bounds__";
  size_t start = text.find(marker);
  if (start == string::npos) return "";
  start = text.find_first_not_of(SPACES, start + marker.size());
  if (text.compare(start, bounds.size(), bounds) == 0) start = closing(text, start + bounds.size()) + 1;
  const string name = text.substr(start, text.find('(', start) - start);
  text.replace(start, name.size(), " emulated_kernel");
  text += "\nEXPORT_KERNEL(emulated_kernel)\n";
  return trimmed(name);
}

}  // namespace emulator
