// Included before the kernel, so that a build for a wider x86 set runs on AVX2. EMULATE_512 is AVX-512 with
// VNNI, and otherwise it is AVX-VNNI. SIMDe has to see the real processor's macros, so it comes first.
#include <immintrin.h>

#define __mmask64 aliased_mask64  // SIMDe would declare it again, as another type.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifdef EMULATE_512

#define __AVX512BW__ 1
#define __AVX512VNNI__ 1
#define __m512i simde__m512i

// SIMDe lacks this one.
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16 low_shorts
inline __m256i low_shorts(simde__m512i words) {
  typedef int Wide __attribute__((vector_size(64)));
  typedef short Narrow __attribute__((vector_size(32)));
  return __m256i(__builtin_convertvector(Wide(words), Narrow));
}

#else

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#endif
