// Text that a person typed: its spaces, its case, and how a message shows it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace te_rocm {

// Space is all that Unicode counts as such, line ends and the no-break space included.
std::string_view trimmed(std::string_view text);
std::vector<std::string> words_of(std::string_view text);

// Of ASCII letters, in any locale.
std::string lowercase(std::string_view text);

// Its start, with all else escaped, so that a character that only looks right shows.
std::string in_ascii(std::string_view text);
inline std::string quote(std::string_view text) { return '\'' + in_ascii(text) + '\''; }

// For a path or a name: its start, with control characters and what is not UTF-8 escaped.
std::string printable(std::string_view text);

}  // namespace te_rocm
