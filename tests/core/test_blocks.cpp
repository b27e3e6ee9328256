// The reference here is unpack_row(), which the Python tests hold to the files' own definition.
#include <algorithm>
#include <cmath>

#include "harness.h"
#include "pack.h"

namespace outrider::testing {
namespace {

constexpr int kRows = 37, kCols = 512;

struct Sample {
  Matrix matrix;
  std::vector<uint8_t> data;
};

// Random bytes under scales of both signs. The first rows repeat one byte, which makes the largest sums there can be.
Sample random_blocks(const BlockFormat& format) {
  using enum BlockType;
  const int row_bytes = kCols / format.weights * format.bytes;
  const bool scales_last = format.type == kQ2_K || format.type == kQ3_K || format.type == kQ6_K;
  constexpr uint8_t kExtremes[] = {0x00, 0xff, 0x80, 0x7f, 0x77};
  std::vector<uint8_t> blocks(kRows * row_bytes);
  for (int at = 0; at < kRows * row_bytes; ++at) {
    blocks[at] = at / row_bytes < 5 ? kExtremes[at / row_bytes] : random_below(256);
  }
  for (int at = 0; at < kRows * row_bytes; at += format.bytes) {
    uint8_t* scales = &blocks[at + (scales_last ? format.bytes - format.scale_bytes : 0)];
    if (format.scale_bytes == 1) scales[0] = 124 + random_below(4);
    for (int high = 1; high < format.scale_bytes; high += 2)
      scales[high] = 0x20 + random_below(8) + 128 * random_below(2);
  }
  Sample sample{lay_out_blocks(format.type, kRows, kCols, kCols), {}};
  sample.data.resize(sample.matrix.bytes);
  sample.matrix.data = sample.data.data();
  ThreadPool pool(1);
  expect(pack_blocks(sample.matrix, sample.data.data(), blocks.data(), 0, kRows, pool));
  return sample;
}

// Calls check(product found, product in doubles, weights, activations) for every output.
template <class Check>
void for_products(const Kernels& kernels, const Matrix& matrix, const Floats& x, const Check& check) {
  const int count = static_cast<int>(x.size() / kCols);
  const Floats out = multiply(kernels, matrix, x.data(), count);
  Floats weights(kCols);
  for (int channel = 0; channel < kRows; ++channel) {
    unpack_row(matrix, channel, weights.data());
    for (int row = 0; row < count; ++row) {
      double wanted = 0;
      for (int col = 0; col < kCols; ++col) wanted += double(weights[col]) * x[row * kCols + col];
      check(out[row * kRows + channel], wanted, weights, &x[row * kCols]);
    }
  }
}

// These activations are quantised without error, so nothing hides a 16-bit sum that saturates or overflows.
TEST(block_products_are_exact_for_whole_activations) {
  Floats x(7 * kCols);
  for (int i = 0; i < 7 * kCols; ++i) {
    const int row = i / kCols, code = row == 0 ? 127 : row == 1 ? -127 : i % 16 == 5 ? 127 : random_below(255) - 127;
    x[i] = row == 2 ? 0 : code * (1 + i / kBlock % 5) / 64.0f;
  }
  for (const BlockFormat& format : kBlockFormats) {
    const Sample sample = random_blocks(format);
    for_products(kernels, sample.matrix, x, [](float found, double wanted, const Floats& weights, const float* row) {
      double size = 0;
      for (int col = 0; col < kCols; ++col) size += std::abs(weights[col] * row[col]);
      expect_near(found, wanted, 2e-6 * size);
    });
  }
}

// llama.cpp rounds activations to bytes, with one scale for each of the matrix's blocks.
TEST(block_products_beat_one_activation_scale_a_block) {
  Floats x = random_floats(12 * kCols);
  for (float& value : x) value = value * value * value / (1.02f - std::abs(value));  // heavy tails, as in a model
  for (const BlockFormat& format : kBlockFormats) {
    const Sample sample = random_blocks(format);
    double ours = 0, theirs = 0;
    for_products(kernels, sample.matrix, x, [&](float found, double wanted, const Floats& weights, const float* row) {
      double coarse = 0;
      for (int first = 0; first < kCols; first += format.weights) {
        float scale = 0;
        for (int col = first; col < first + format.weights; ++col) scale = std::max(scale, std::abs(row[col]) / 127);
        for (int col = first; col < first + format.weights; ++col)
          coarse += std::rint(row[col] / scale) * scale * weights[col];
      }
      ours += std::abs(found - wanted), theirs += std::abs(coarse - wanted);
    });
    expect(ours < 0.95 * theirs);
  }
}

TEST(a_block_product_has_the_same_bits_in_any_batch) {
  const int most = 2 * kernels.tile_rows + 1;
  const Floats x = random_floats(most * kCols);
  for (const BlockFormat& format : kBlockFormats) {
    const Sample sample = random_blocks(format);
    const Floats all = multiply(kernels, sample.matrix, x.data(), most, 3);
    for (int count = 1; count <= kernels.tile_rows; ++count) {
      const Floats last = multiply(kernels, sample.matrix, &x[(most - count) * kCols], count);
      expect(same_bits(last, std::span(all).last(last.size())));
    }
  }
}

}  // namespace
}  // namespace outrider::testing
