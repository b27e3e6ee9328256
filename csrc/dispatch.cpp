#include "dispatch.h"

#include <stdexcept>

#include "system.h"

#if defined(OUTRIDER_X86)
#include <cpuid.h>
#endif

namespace outrider {
namespace {

#if defined(OUTRIDER_X86) && defined(OUTRIDER_EMULATE)
std::vector<const Kernels*> vector_kernels() { return {&avx512_kernels, &avx_vnni_kernels, &avx2_kernels}; }
#elif defined(OUTRIDER_X86)
bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// From the processor itself, as not every compiler's runtime library has what __builtin_cpu_supports needs.
std::vector<const Kernels*> vector_kernels() {
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6;  // the registers that the system must save
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_all(saved, kAvxState) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return {};
  std::vector<const Kernels*> found;
  if (has_all(saved, kAvx512State) && has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
      (c & bit_AVX512VNNI)) {
    found.push_back(&avx512_kernels);
  }
#ifdef OUTRIDER_HAS_AVX_VNNI
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4)) found.push_back(&avx_vnni_kernels);
#endif
  found.push_back(&avx2_kernels);
  return found;
}
#elif defined(OUTRIDER_NEON)
std::vector<const Kernels*> vector_kernels() {
  if (!has_arm_dot_product()) return {};
  if (!has_arm_matrix_multiply()) return {&neon_kernels};
  static const Kernels i8mm_kernels = [] {
    Kernels kernels = neon_kernels;
    kernels.name = "i8mm", kernels.multiply = multiply_i8mm;
    return kernels;
  }();
  return {&i8mm_kernels, &neon_kernels};
}
#else
std::vector<const Kernels*> vector_kernels() { return {}; }
#endif

}  // namespace

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found = vector_kernels();
  found.push_back(&portable_kernels);
  return found;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name.empty() || name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels of that name");
}

}  // namespace outrider
