#include <algorithm>
#include <bit>
#include <cmath>

#include "harness.h"
#include "pack.h"

namespace outrider::testing {
namespace {

constexpr int kRows = 37, kCols = 77;

// Entry (i, j) of Sylvester's Hadamard matrix, repeated in both directions.
int hadamard(int i, int j, int size = kBlock) { return std::popcount(unsigned(i & j) % size) % 2 ? -1 : 1; }

// A packed matrix and the weights that it stands for.
struct Sample {
  Matrix matrix;
  std::vector<uint8_t> data;
  Floats weights;

  explicit Sample(const Matrix& layout) : matrix(layout), data(layout.bytes), weights(kRows * kCols) {
    matrix.data = data.data();
  }
  Sample(Sample&&) = default;
};

// Random rows, but for the first few, which line up with each other to make the largest sums there can be.
Floats hard_rows(int count) {
  Floats x = random_floats(count * kCols);
  for (int col = 0; col < kCols; ++col) {
    x[col] = 1;
    x[kCols + col] = -hadamard(1, col);
    x[2 * kCols + col] = hadamard(30, col);
    x[3 * kCols + col] *= col % kBlock ? 1e-3f : 1e4f;
    x[4 * kCols + col] = col % kBlock < 2;
    x[5 * kCols + col] = 0;
  }
  return x;
}

Sample from_floats(Format format, bool rotated, int group = kBlock, float norm = kBalancedNorm) {
  Sample sample(lay_out(format, kRows, kCols, group, rotated, norm));
  ThreadPool pool(1);
  expect(pack_floats(sample.matrix, sample.data.data(), hard_rows(kRows).data(), 0, kRows, pool));
  for (int row = 0; row < kRows; ++row) unpack_row(sample.matrix, row, &sample.weights[row * kCols]);
  return sample;
}

double decode(Format format, int code, int zero) {
  constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (format == Format::kFp4) return code < 8 ? kE2M1[code] : -kE2M1[code - 8];
  return code - (format == Format::kInt8 ? 128 : format == Format::kInt4 ? 8 : zero);
}

Sample from_codes(Format format, int group) {
  const int top = format == Format::kInt8 ? 255 : 15, groups = (kCols + group - 1) / group;
  std::vector<uint8_t> codes(kRows * kCols), zeros(kRows * groups);
  Floats scales(zeros.size());
  for (uint8_t& code : codes) code = random_below(top + 1);
  for (uint8_t& zero : zeros) zero = random_below(16);
  for (float& scale : scales) scale = (1 + random_below(64)) / 256.0f;
  for (int col = 0; col < kCols; ++col)
    codes[col] = 0, codes[kCols + col] = top, codes[2 * kCols + col] = col % 2 * top;
  std::fill_n(zeros.begin(), groups, 15);
  std::fill_n(zeros.begin() + groups, groups, 0);

  Sample sample(lay_out(format, kRows, kCols, group, false, largest_norm(codes.data(), kRows, kCols)));
  ThreadPool pool(1);
  expect(pack_codes(sample.matrix, sample.data.data(), codes.data(), scales.data(),
                    format == Format::kInt4Zero ? zeros.data() : nullptr, 0, kRows, pool));
  for (int i = 0; i < kRows * kCols; ++i) {
    const int at = i / kCols * groups + i % kCols / group;
    sample.weights[i] = decode(format, codes[i], zeros[at]) * scales[at];
  }
  return sample;
}

std::vector<Sample> every_format() {
  std::vector<Sample> all;
  for (Format format : {Format::kFloat32, Format::kBFloat16}) all.push_back(from_floats(format, false));
  for (Format format : {Format::kInt8, Format::kInt4}) {
    for (bool rotated : {false, true}) all.push_back(from_floats(format, rotated));
    for (int group : {32, 128}) all.push_back(from_codes(format, group));
  }
  all.push_back(from_floats(Format::kInt8, true, 64));
  for (float norm : {kBalancedNorm, kLargestNorm}) all.push_back(from_floats(Format::kInt8, true, 128, norm));
  for (int group : {32, 64}) all.push_back(from_floats(Format::kNonLinear, false, group));
  for (Format format : {Format::kInt4Zero, Format::kFp4}) {
    for (int group : {16, 32, 64}) all.push_back(from_codes(format, group));
  }
  return all;
}

// The row that the kernels' quantised activations stand for, with its padding.
std::vector<double> as_prepared(const Kernels& kernels, const InputSpec& spec, const float* x) {
  if (spec.block == 0) return {x, x + spec.cols};
  std::vector<double> values((spec.cols + spec.span - 1) / spec.span * spec.span);
  const PreparedSize size = kernels.prepared_size(spec);
  std::vector<uint8_t> parts(size.row);
  kernels.prepare(x, spec, parts.data(), size.block);
  for (size_t col = 0; col < values.size(); ++col) {
    const uint8_t* part = &parts[col / spec.block * size.block];
    const double value = int8_t(part[col % spec.block]) * double(*reinterpret_cast<const float*>(part + spec.block));
    if (!spec.rotated) values[col] = value;
    for (int k = 0; spec.rotated && k < spec.span; ++k) {
      values[col / spec.span * spec.span + k] += hadamard(col, k, spec.span) * value / spec.span;
    }
  }
  return values;
}

TEST(prepared_activations_stay_close_to_the_row) {
  const Floats x = hard_rows(9);
  for (const Sample& sample : every_format()) {
    for (int row = 0; row < 9; ++row) {
      const std::vector<double> found = as_prepared(kernels, sample.matrix.input, &x[row * kCols]);
      double error = 0, energy = 0;
      for (int col = 0; col < kCols; ++col) {
        error += std::pow(found[col] - x[row * kCols + col], 2);
        energy += std::pow(x[row * kCols + col], 2);
      }
      expect_near(std::sqrt(error), 0, 0.05 * std::sqrt(energy));
    }
  }
}

// So close a match leaves no room for a 16-bit sum that saturates or overflows.
TEST(products_are_exact_for_the_prepared_activations) {
  constexpr int kCount = 9;
  const Floats x = hard_rows(kCount);
  for (Sample& sample : every_format()) {
    const Floats out = multiply(kernels, sample.matrix, x.data(), kCount);
    // Rotation spreads rounding errors into the padding, so the reference reads that too.
    Matrix padded = sample.matrix;
    if (padded.input.rotated) padded.cols = padded.padded_cols;
    Floats weights(padded.cols);
    for (int row = 0; row < kCount; ++row) {
      const std::vector<double> seen = as_prepared(kernels, sample.matrix.input, &x[row * kCols]);
      for (int channel = 0; channel < kRows; ++channel) {
        std::copy_n(&sample.weights[channel * kCols], kCols, weights.begin());
        if (padded.input.rotated) unpack_row(padded, channel, weights.data());
        double wanted = 0, left = 0, right = 0;
        for (int col = 0; col < padded.cols; ++col) {
          wanted += seen[col] * weights[col], left += seen[col] * seen[col], right += weights[col] * weights[col];
        }
        expect_near(out[row * kRows + channel], wanted, 2e-6 * std::sqrt(left * right));
      }
    }
  }
}

TEST(a_product_has_the_same_bits_in_any_batch) {
  const int most = 2 * kernels.tile_rows + 3;
  const Floats x = random_floats(most * kCols);
  for (const Sample& sample : every_format()) {
    const Floats all = multiply(kernels, sample.matrix, x.data(), most, 3);
    for (int count = 1; count <= kernels.tile_rows + 1; ++count) {
      const Floats last = multiply(kernels, sample.matrix, &x[(most - count) * kCols], count);
      expect(same_bits(last, std::span(all).last(last.size())));
    }
  }
}

// Many rows take other routines than a few do, with weights that are unpacked in slices of two lengths.
TEST(a_row_has_the_same_bits_among_many_rows_and_long_ones) {
  constexpr int kChannels = 70, kLong = 2048 + 256;
  const int most = 8 * kernels.tile_rows + 1;
  const Floats x = random_floats(most * kLong);
  std::vector<Matrix> layouts = {
      lay_out(Format::kInt8, kChannels, kLong, 128, true, kLargestNorm),
      lay_out(Format::kNonLinear, kChannels, kLong, 64, false, 0),
      lay_out(Format::kInt4, 5, kLong - 40, 96, false, 0),
      lay_out(Format::kInt4Zero, 5, kLong - 40, 48, false, 0),
      lay_out(Format::kInt4Zero, 5, kLong, kLong, false, 0),
      lay_out(Format::kFp4, 5, kLong, 16, false, 0),
  };
  for (const BlockFormat& format : kBlockFormats) layouts.push_back(lay_out_blocks(format.type, 5, kLong, kLong));
  for (Matrix& matrix : layouts) {
    // Without bit 6 of any byte, every scale is finite.
    std::vector<uint8_t> data(matrix.bytes);
    for (size_t i = 0; i < data.size(); ++i) data[i] = random_below(256) & (i < matrix.scales_at ? 255 : 0x3f);
    matrix.data = data.data();
    for (size_t at = matrix.channel_scales_at; at && at < data.size(); at += 4) data[at + 3] = 0x3f;
    const Floats first = multiply(kernels, matrix, x.data(), 1);
    for (int count : {kernels.tile_rows + 1, 3 * kernels.tile_rows + 1, most}) {
      if (count == most && matrix.rows < kChannels) continue;
      const Floats all = multiply(kernels, matrix, x.data(), count, 2);
      const Floats last = multiply(kernels, matrix, &x[(count - 1) * matrix.cols], 1);
      expect(same_bits(first, std::span(all).first(first.size())) && same_bits(last, std::span(all).last(last.size())));
    }
  }
}

}  // namespace
}  // namespace outrider::testing
