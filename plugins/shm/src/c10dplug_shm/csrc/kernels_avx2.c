/* For x86 processors with AVX2 and F16C. Only these functions are compiled for them. */
#include "reduce.h"

#if defined(__x86_64__)

#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define KERNELS avx2_kernels

enum { LANES = 8 };

TARGET static void widen_float16(float *restrict wide, const uint16_t *restrict narrow, size_t length) {
    size_t i = 0;
    for (; i + LANES <= length; i += LANES)
        _mm256_storeu_ps(wide + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(narrow + i))));
    for (; i < length; i++) wide[i] = _cvtsh_ss(narrow[i]);
}

TARGET static void narrow_float16(uint16_t *restrict narrow, const float *restrict wide, size_t length) {
    size_t i = 0;
    for (; i + LANES <= length; i += LANES)
        _mm_storeu_si128((void *)(narrow + i), _mm256_cvtps_ph(_mm256_loadu_ps(wide + i), _MM_FROUND_TO_NEAREST_INT));
    for (; i < length; i++) narrow[i] = _cvtss_sh(wide[i], _MM_FROUND_TO_NEAREST_INT);
}

#include "kernels.h"

#endif
