// Usage: test_kernels TABLE...   Fails if this build, on this processor, lacks one of the named kernel tables.
#include "harness.h"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>

#include "dispatch.h"
#include "ops/products.h"

namespace outrider::testing {
namespace {

uint64_t random_state;

std::vector<std::pair<const char*, Test>>& tests() {
  static std::vector<std::pair<const char*, Test>> all;
  return all;
}

[[noreturn]] void fail(const char* file, int line, const char* detail) {
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + detail);
}

int count_failures(const char* table) {
  int failures = 0;
  for (const auto& [name, test] : tests()) {
    random_state = 1;
    try {
      test(find_kernels(table));
    } catch (const std::exception& error) {
      std::printf("FAILED %s on %s: %s\n", name, table, error.what());
      ++failures;
    }
  }
  std::printf("%s: %zu passed, %d failed\n", table, tests().size() - failures, failures);
  return failures;
}

}  // namespace

bool enrol(const char* name, Test test) {
  tests().emplace_back(name, test);
  return true;
}

void expect(bool holds, const char* file, int line) {
  if (!holds) fail(file, line, "");
}

void expect_near(double found, double wanted, double tolerance, const char* file, int line) {
  if (std::abs(found - wanted) <= tolerance) return;
  char detail[100];
  std::snprintf(detail, sizeof detail, ": %.9g is not within %.3g of %.9g", found, tolerance, wanted);
  fail(file, line, detail);
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

int random_below(int bound) {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return static_cast<int>((random_state >> 33) % bound);
}

Floats random_floats(size_t count, float magnitude) {
  Floats values(count);
  for (float& value : values) value = (random_below(1 << 24) * 0x1p-23f - 1) * magnitude;
  return values;
}

Floats multiply(const Kernels& kernels, const Matrix& matrix, const float* x, int count, int threads) {
  Runtime runtime(threads, kernels.name);
  Floats out(count * matrix.rows, NAN);
  const ops::Multiplication job{.matrix = &matrix, .x = x, .rows = nullptr, .count = count, .out = out.data()};
  ops::multiply_all(runtime, {&job, 1});
  return out;
}

}  // namespace outrider::testing

int main(int argc, char** argv) {
  if (argc < 2) {
    std::printf("Name the kernel tables to test, such as: %s portable\n", argv[0]);
    return 2;
  }
  int failures = 0;
  for (int i = 1; i < argc; ++i) failures += outrider::testing::count_failures(argv[i]);
  return failures != 0;
}
