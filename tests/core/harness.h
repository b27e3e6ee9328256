// Just enough of a test framework to cross-compile with no dependencies. Each test runs once for each kernel table.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace outrider::testing {

using Floats = std::vector<float>;
using Test = void (*)(const Kernels&);

bool enrol(const char* name, Test test);

#define TEST(name)                                        \
  static void name(const Kernels& kernels);               \
  static const bool name##_enrolled = enrol(#name, name); \
  static void name(const Kernels& kernels)

// A failed expectation ends its test.
void expect(bool holds, const char* file = __builtin_FILE(), int line = __builtin_LINE());
void expect_near(double found, double wanted, double tolerance, const char* file = __builtin_FILE(),
                 int line = __builtin_LINE());

bool same_bits(std::span<const float> a, std::span<const float> b);

// The generator restarts for each test.
int random_below(int bound);
Floats random_floats(size_t count, float magnitude = 1);

// The products of `count` rows, as a linear layer computes them.
Floats multiply(const Kernels& kernels, const Matrix& matrix, const float* x, int count, int threads = 1);

}  // namespace outrider::testing
