/* For the instructions that every processor of the architecture has: SSE2 on x86-64, and NEON on Arm. */
#include <stdint.h>
#include <string.h>

#if defined(__aarch64__)

static void widen_float16(float *restrict wide, const uint16_t *restrict narrow, size_t length) {
    for (size_t i = 0; i < length; i++) {
        __fp16 value;
        memcpy(&value, &narrow[i], sizeof value);
        wide[i] = value;
    }
}

static void narrow_float16(uint16_t *restrict narrow, const float *restrict wide, size_t length) {
    for (size_t i = 0; i < length; i++) {
        __fp16 value = (__fp16)wide[i];
        memcpy(&narrow[i], &value, sizeof value);
    }
}

#else

union word {
    float value;
    uint32_t bits;
};

enum { INFINITY_16 = 0x7c00, NAN_16 = 0x7e00, INFINITY_32 = 0x7f800000, MORE_MANTISSA = 13 };

/* Multiplying by 2^112 moves the exponent from one bias to the other, and normalises a denormal. */
static void widen_float16(float *restrict wide, const uint16_t *restrict narrow, size_t length) {
    for (size_t i = 0; i < length; i++) {
        uint32_t sign = narrow[i] & 0x8000u, magnitude = narrow[i] & 0x7fffu;
        union word word = {.bits = magnitude << MORE_MANTISSA};
        word.value *= 0x1p112f;
        word.bits |= sign << 16 | (magnitude >= INFINITY_16 ? INFINITY_32 : 0);
        wide[i] = word.value;
    }
}

/* To the nearest, and ties to even. Adding 0.5 does that for a denormal, since the sum's last bit is worth 2^-24. */
static void narrow_float16(uint16_t *restrict narrow, const float *restrict wide, size_t length) {
    const union word half = {0.5f}, least_normal = {0x1p-14f}, too_large = {0x1p16f};
    for (size_t i = 0; i < length; i++) {
        union word word = {wide[i]};
        uint32_t sign = word.bits >> 16 & 0x8000u, bits = word.bits &= 0x7fffffffu;
        word.value += half.value;
        uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> MORE_MANTISSA & 1)) >> MORE_MANTISSA;
        uint32_t is_denormal = bits < least_normal.bits ? ~0u : 0;
        uint32_t finite = ((word.bits - half.bits) & is_denormal) | (normal & ~is_denormal);
        uint32_t is_finite = bits < too_large.bits ? ~0u : 0, special = bits > INFINITY_32 ? NAN_16 : INFINITY_16;
        narrow[i] = (uint16_t)(sign | (finite & is_finite) | (special & ~is_finite));
    }
}

#endif

#define TARGET
#define KERNELS baseline_kernels
#include "kernels.h"
