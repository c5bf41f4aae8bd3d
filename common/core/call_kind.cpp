#include "core/call_kind.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "core/errors.h"
#include "core/selector.h"
#include "runtime/image_file.h"

namespace te_rocm {
namespace {

enum Pattern { kFull, kCausal, kWindow, kDecoding };
enum Length { kTiny, kShort, kMedium, kLong };

constexpr std::string_view kPasses[] = {"forward", "backward"};
constexpr std::string_view kDtypes[] = {"bf16", "fp16", "fp32"};
constexpr std::string_view kHeads[] = {"64", "128", "192", "256", "512"};
constexpr std::string_view kPatterns[] = {"full", "causal", "window", "decoding"};
constexpr std::string_view kLayouts[] = {"dense", "packed"};
constexpr std::string_view kLengths[] = {"tiny", "short", "medium", "long"};
constexpr std::string_view kFeatureNames[] = {"bias",    "dbias",   "alibi",        "mask",
                                              "softcap", "dropout", "deterministic"};

struct Vocabulary {
  std::string_view field;
  std::span<const std::string_view> words;

  uint8_t index_of(const std::string& word) const {
    const auto found = std::ranges::find(words, word);
    if (found != words.end()) return found - words.begin();
    bad_argument(field, " is '", word, "'; expected one of ",
                 join({words.begin(), words.end()}, ", "));
  }
};

// In the order of CallKind::Field.
constexpr Vocabulary kVocabularies[] = {
    {"pass", kPasses},    {"dtype", kDtypes},   {"head", kHeads},           {"pattern", kPatterns},
    {"layout", kLayouts}, {"length", kLengths}, {"features", kFeatureNames}};

// The most keys that one query sees.
int64_t keys_in_reach(const Problem& p) {
  const int64_t span = int64_t{window_reach(p.window_left)} + window_reach(p.window_right) + 1;
  return std::min(span, pair_extent(p.keys));
}

Pattern pattern_of(const Call& call) {
  const Problem& p = call.problem;
  if (call.pass == NVTE_ATTN_FORWARD && is_decoding(p)) return kDecoding;
  if (keys_in_reach(p) < pair_extent(p.keys)) return kWindow;
  return p.window_right == 0 ? kCausal : kFull;
}

Length length_of(const Problem& p, Pattern pattern) {
  // Below this a GPU waits for the host, whichever kernel runs.
  constexpr double kTinyPairs = 1 << 23;
  const int64_t keys = keys_in_reach(p);
  const double rows = double(p.queries.packed ? 1 : p.batch) * p.heads * p.queries.rows;
  if (pattern != kDecoding && rows * keys < kTinyPairs) return kTiny;
  return keys <= 1024 ? kShort : keys <= 4096 ? kMedium : kLong;
}

uint8_t head_class_of(const Problem& p) {
  const int64_t size = std::max(p.head_dim_qk, p.head_dim_v);
  return (size > 64) + (size > 128) + (size > 192) + (size > 256);
}

uint8_t features_of(const Call& call) {
  const Problem& p = call.problem;
  const bool is_backward = call.pass == NVTE_ATTN_BACKWARD;
  const bool present[std::size(kFeatureNames)] = {
      has_dense_bias(p),
      is_backward && p.d_bias.data,
      p.bias_type == NVTE_ALIBI,
      has_mask_of_pairs(p) || p.queries.padding_mask || p.keys.padding_mask,
      p.softcap > 0,
      p.dropout > 0,
      is_backward && p.deterministic};
  uint8_t bits = 0;
  for (size_t n = 0; n < std::size(present); ++n) bits |= present[n] << n;
  return bits;
}

uint8_t parse_features(const Vocabulary& vocabulary, const std::string& text) {
  if (text == "none") return 0;
  require(!text.empty(), "features is empty; expected none, or names joined by +");
  uint8_t bits = 0;
  for (const std::string& name : split(text, '+')) bits |= 1 << vocabulary.index_of(name);
  return bits;
}

std::string describe_features(uint8_t bits) {
  std::string text;
  for (size_t n = 0; n < std::size(kFeatureNames); ++n) {
    if (bits >> n & 1) text += concat(text.empty() ? "" : "+", kFeatureNames[n]);
  }
  return text.empty() ? "none" : text;
}

}  // namespace

CallKind::CallKind(const Call& call) {
  const Problem& p = call.problem;
  const Pattern pattern = pattern_of(call);
  values_[kPass] = call.pass == NVTE_ATTN_BACKWARD;
  values_[kDtype] = p.dtype == kNVTEBFloat16 ? 0 : p.dtype == kNVTEFloat16 ? 1 : 2;
  values_[kPattern] = pattern;
  values_[kLength] = length_of(p, pattern);
  if (has(kHead)) values_[kHead] = head_class_of(p);
  if (has(kLayout)) values_[kLayout] = p.queries.packed || p.keys.packed;
  if (has(kFeatures)) values_[kFeatures] = features_of(call);
}

CallKind::CallKind(const std::vector<std::string>& words) {
  std::array<bool, kFieldCount> is_given{};
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const auto vocabulary =
        std::ranges::find(kVocabularies, word.substr(0, equals), &Vocabulary::field);
    require(equals != std::string::npos && vocabulary != std::end(kVocabularies), "'", word,
            "' is no field of a kind");
    const auto field = vocabulary - kVocabularies;
    require(!is_given[field], vocabulary->field, " is given twice");
    is_given[field] = true;
    const std::string value = word.substr(equals + 1);
    values_[field] =
        field == kFeatures ? parse_features(*vocabulary, value) : vocabulary->index_of(value);
  }
  for (int field = 0; field < kFieldCount; ++field) {
    require(is_given[field] == has(Field(field)), kVocabularies[field].field,
            is_given[field] ? " does not apply to decoding" : " is missing");
  }
}

std::string CallKind::text() const {
  std::string text;
  for (int field = 0; field < kFieldCount; ++field) {
    if (!has(Field(field))) continue;
    const auto& [name, words] = kVocabularies[field];
    text += concat(field == 0 ? "" : " ", name, "=");
    text += field == kFeatures ? describe_features(values_[field]) : words[values_[field]];
  }
  return text;
}

// Decoding is a race to read K and V, which little else about the call decides.
bool CallKind::has(Field field) const {
  return values_[kPattern] != kDecoding ||
         (field != kHead && field != kLayout && field != kFeatures);
}

}  // namespace te_rocm
