/* The loops, written for the compiler to vectorise. A file includes this once for its set of instructions, after it has
 * defined TARGET, KERNELS, widen_float16 and narrow_float16. There are at least two operands. */
#include <string.h>

#include "reduce.h"

#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define BAND(a, b) ((a) & (b))
#define BOR(a, b) ((a) | (b))
#define BXOR(a, b) ((a) ^ (b))
#define MIN(a, b) ((b) < (a) ? (b) : (a))
#define MAX(a, b) ((b) > (a) ? (b) : (a))
/* A NaN in `a` stays because no comparison with it holds. */
#define FLOAT_MIN(a, b) ((((b) < (a)) | ((b) != (b))) ? (b) : (a))
#define FLOAT_MAX(a, b) ((((b) > (a)) | ((b) != (b))) ? (b) : (a))

/* A block is summed in registers and stored last. So the compiler needs no second loop for a result that is also an
 * operand, which might treat two NaNs differently. */
#define KERNEL(type, OP) \
    TARGET static void OP##_##type(void *result, const void *const *operands, int count, size_t blocks) { \
        enum { LENGTH = BLOCK_BYTES / sizeof(type) }; \
        for (size_t start = 0; start < blocks * LENGTH; start += LENGTH) { \
            type total[LENGTH]; \
            const type *first = (const type *)operands[0] + start, *next = (const type *)operands[1] + start; \
            for (size_t i = 0; i < LENGTH; i++) total[i] = (type)OP(first[i], next[i]); \
            for (int index = 2; index < count; index++) { \
                next = (const type *)operands[index] + start; \
                for (size_t i = 0; i < LENGTH; i++) total[i] = (type)OP(total[i], next[i]); \
            } \
            for (size_t i = 0; i < LENGTH; i++) ((type *)result)[start + i] = total[i]; \
        } \
    }

#define FLOAT_KERNELS(type) KERNEL(type, SUM) KERNEL(type, PRODUCT) KERNEL(type, FLOAT_MIN) KERNEL(type, FLOAT_MAX)
#define ORDER_KERNELS(type) KERNEL(type, MIN) KERNEL(type, MAX)
/* Signed integers use these too: the bits are the same, and an overflow is defined. */
#define WRAPPING_KERNELS(type) \
    KERNEL(type, SUM) KERNEL(type, PRODUCT) KERNEL(type, BAND) KERNEL(type, BOR) KERNEL(type, BXOR)

FLOAT_KERNELS(float)
FLOAT_KERNELS(double)
ORDER_KERNELS(int8_t)
ORDER_KERNELS(uint8_t)
ORDER_KERNELS(int32_t)
ORDER_KERNELS(int64_t)
WRAPPING_KERNELS(uint8_t)
WRAPPING_KERNELS(uint32_t)
WRAPPING_KERNELS(uint64_t)

TARGET static void widen_bfloat16(float *restrict wide, const uint16_t *restrict narrow, size_t length) {
    for (size_t i = 0; i < length; i++) {
        uint32_t bits = (uint32_t)narrow[i] << 16;
        memcpy(&wide[i], &bits, sizeof bits);
    }
}

/* To the nearest, and ties to even. */
TARGET static void narrow_bfloat16(uint16_t *restrict narrow, const float *restrict wide, size_t length) {
    for (size_t i = 0; i < length; i++) {
        uint32_t bits;
        memcpy(&bits, &wide[i], sizeof bits);
        uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
        narrow[i] = (uint16_t)((wide[i] != wide[i] ? bits | 0x400000 : rounded) >> 16);
    }
}

#define FLOAT_ROW(type) \
    { SUM_##type, PRODUCT_##type, FLOAT_MIN_##type, FLOAT_MAX_##type }
#define INTEGER_ROW(type, bits) \
    { SUM_##bits, PRODUCT_##bits, MIN_##type, MAX_##type, BAND_##bits, BOR_##bits, BXOR_##bits }

const struct kernels KERNELS = {
    .plain[PLUGSHM_FLOAT32] = FLOAT_ROW(float),
    .plain[PLUGSHM_FLOAT64] = FLOAT_ROW(double),
    .plain[PLUGSHM_INT8] = INTEGER_ROW(int8_t, uint8_t),
    .plain[PLUGSHM_UINT8] = INTEGER_ROW(uint8_t, uint8_t),
    .plain[PLUGSHM_INT32] = INTEGER_ROW(int32_t, uint32_t),
    .plain[PLUGSHM_INT64] = INTEGER_ROW(int64_t, uint64_t),
    .widen = {[PLUGSHM_FLOAT16] = widen_float16, [PLUGSHM_BFLOAT16] = widen_bfloat16},
    .narrow = {[PLUGSHM_FLOAT16] = narrow_float16, [PLUGSHM_BFLOAT16] = narrow_bfloat16},
};
