#include "reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace {

double default_alibi_slope(size_t head, size_t heads) {
  const double power = std::bit_floor(heads);
  return std::exp2(head < power ? -8 * (head + 1.0) / power
                                : -4 * (2 * (head - power) + 1) / power);
}

// One query of one head.
class Row {
 public:
  Row(const Config& config, const Inputs& inputs, const std::function<double(double)>& round,
      size_t sequence, size_t head, size_t position)
      : c(config),
        in(inputs),
        round(round),
        sequence(sequence),
        head(head),
        position(position),
        keys(in.keys.lengths[sequence]),
        index((in.queries.starts[sequence] + position) * c.heads + head) {}

  void add_to(Results& results) const {
    Values probabilities(keys);
    for (size_t key = 0; key < keys; ++key) probabilities[key] = score(key);
    const double sink = c.softmax == NVTE_LEARNABLE_SOFTMAX    ? in.sinks[head]
                        : c.softmax == NVTE_OFF_BY_ONE_SOFTMAX ? 0
                                                               : -INFINITY;
    double sum = std::exp(sink);
    for (const double score : probabilities) {
      sum += std::exp(score);
      results.row_max[index] = std::max(results.row_max[index], score);
    }
    results.lse[index] = std::log(sum);
    if (sum == 0) return;

    Values d_probabilities(keys);
    double delta = 0;
    for (size_t key = 0; key < keys; ++key) {
      probabilities[key] = round(std::exp(probabilities[key]) / sum);
      const double weight = round(probabilities[key] * dropout_factor(key));
      add_scaled(results.out, index, weight, in.v, key_index(key), c.dim_v);
      add_scaled(results.d_v, key_index(key), weight, in.d_out, index, c.dim_v);
      d_probabilities[key] = round(dot(in.d_out, in.v, key, c.dim_v) * dropout_factor(key));
      delta += probabilities[key] * d_probabilities[key];
    }
    if (c.softmax == NVTE_LEARNABLE_SOFTMAX)
      results.d_sinks[head] -= round(round(std::exp(sink) / sum) * delta);

    for (size_t key = 0; key < keys; ++key) {
      const double d_score = round(probabilities[key] * (d_probabilities[key] - delta));
      const double d_product = round(d_score * c.scale);
      if (c.bias == NVTE_PRE_SCALE_BIAS) results.d_bias[bias_index(key)] += d_product;
      if (c.bias == NVTE_POST_SCALE_BIAS) results.d_bias[bias_index(key)] += d_score;
      add_scaled(results.d_q, index, d_product, in.k, key_index(key), c.dim_qk);
      add_scaled(results.d_k, key_index(key), d_product, in.q, index, c.dim_qk);
    }
  }

 private:
  double score(size_t key) const {
    const bool top_left = c.mask == NVTE_CAUSAL_MASK || c.mask == NVTE_PADDING_CAUSAL_MASK;
    const int64_t shift = top_left ? 0 : keys - in.queries.lengths[sequence];
    const int64_t ahead = key - (position + shift);
    if (c.window_left >= 0 && -ahead > c.window_left) return -INFINITY;
    if (c.window_right >= 0 && ahead > c.window_right) return -INFINITY;

    double value = dot(in.q, in.k, key, c.dim_qk);
    if (c.bias == NVTE_PRE_SCALE_BIAS) value = round(value + in.bias[bias_index(key)]);
    value = round(value * c.scale);
    if (c.bias == NVTE_POST_SCALE_BIAS) value += in.bias[bias_index(key)];
    if (c.bias == NVTE_ALIBI) value -= default_alibi_slope(head, c.heads) * std::abs(ahead);
    return round(value);
  }

  double dropout_factor(size_t key) const {
    if (in.keep.empty()) return 1;
    return in.keep[((sequence * c.heads + head) * c.max_q + position) * c.max_kv + key] /
           (1.0 - c.dropout);
  }

  size_t key_index(size_t key) const {
    return (in.keys.starts[sequence] + key) * c.kv_heads + head / (c.heads / c.kv_heads);
  }

  size_t bias_index(size_t key) const {
    const size_t matrix = sequence % c.bias_batch * c.bias_heads + head % c.bias_heads;
    return (matrix * c.max_q + position) * c.max_kv + key;
  }

  double dot(const Values& per_query, const Values& per_key, size_t key, size_t width) const {
    const double* row = &per_query[index * width];
    return round(std::inner_product(row, row + width, &per_key[key_index(key) * width], 0.0));
  }

  static void add_scaled(Values& sums, size_t to, double factor, const Values& terms, size_t from,
                         size_t width) {
    for (size_t n = 0; n < width; ++n) sums[to * width + n] += factor * terms[from * width + n];
  }

  const Config& c;
  const Inputs& in;
  const std::function<double(double)>& round;
  const size_t sequence, head, position, keys, index;
};

}  // namespace

Results reference(const Config& config, const Inputs& inputs,
                  const std::function<double(double)>& round) {
  const Values unseen(inputs.queries.count * config.heads, -INFINITY);
  Results results{Values(inputs.d_out.size()),
                  unseen,
                  unseen,
                  Values(inputs.q.size()),
                  Values(inputs.k.size()),
                  Values(inputs.v.size()),
                  Values(inputs.bias.size()),
                  Values(inputs.sinks.size())};
  for (size_t sequence = 0; sequence < config.batch; ++sequence) {
    for (size_t head = 0; head < config.heads; ++head) {
      for (size_t position = 0; position < inputs.queries.lengths[sequence]; ++position) {
        Row(config, inputs, round, sequence, head, position).add_to(results);
      }
    }
  }
  for (Values* stored : {&results.out, &results.d_q, &results.d_k, &results.d_v, &results.d_bias,
                         &results.d_sinks}) {
    for (double& value : *stored) value = round(value);
  }
  return results;
}
