#include <math.h>
#include <string.h>

#include "driver.h"
#include "reduce.h"

struct format {
    int dtype, mantissa_bits, bias;
};

/* Infinity counts as the next power of two, which is where rounding treats it as lying. */
static double value_of(struct format format, int bits) {
    int one = 1 << format.mantissa_bits, exponent = bits / one, mantissa = bits % one;
    return ldexp(exponent ? one + mantissa : mantissa, (exponent ? exponent : 1) - format.bias - format.mantissa_bits);
}

/* Every value, every midpoint between two, and the floats on either side of that. Nine of each, for the vector loop. */
static void check_conversions(const struct kernels *kernels, struct format format) {
    int infinity = 0x7fff >> format.mantissa_bits << format.mantissa_bits;
    for (int bits = 0; bits <= 0x7fff; bits++) {
        uint16_t narrow[9] = {(uint16_t)bits, (uint16_t)(bits | 0x8000), [8] = (uint16_t)bits};
        float wide[9];
        kernels->widen[format.dtype](wide, narrow, 9);
        float value = bits < infinity ? (float)value_of(format, bits) : INFINITY;
        CHECK(bits > infinity ? isnan(wide[0]) && isnan(wide[8])
                              : wide[0] == value && wide[1] == -value && signbit(wide[1]) && wide[8] == value);
        if (bits < infinity) {
            wide[2] = wide[8] = (float)((value_of(format, bits) + value_of(format, bits + 1)) / 2);
            wide[3] = nextafterf(wide[2], 0);
            wide[4] = nextafterf(wide[2], INFINITY);
        }
        kernels->narrow[format.dtype](narrow, wide, 9);
        CHECK(bits > infinity ? narrow[0] % 0x8000 > infinity : narrow[0] == bits && narrow[1] == (bits | 0x8000));
        if (bits < infinity)
            CHECK(narrow[2] == bits + bits % 2 && narrow[8] == narrow[2] && narrow[3] == bits && narrow[4] == bits + 1);
    }
}

static void check_nan_wins(const struct kernels *kernels, int op) {
    enum { LENGTH = 70 };
    for (int poisoned = 0; poisoned < 3; poisoned++) {
        float values[3][LENGTH], result[LENGTH];
        for (int rank = 0; rank < 3; rank++)
            for (int i = 0; i < LENGTH; i++) values[rank][i] = rank == poisoned && i % 2 ? NAN : (float)rank;
        reduce_with(kernels, PLUGSHM_FLOAT32, op, result, (const void *[]){values[0], values[1], values[2]}, 3,
                    sizeof result);
        for (int i = 0; i < LENGTH; i++) CHECK(i % 2 ? isnan(result[i]) : result[i] == (op == PLUGSHM_MIN ? 0 : 2));
    }
}

/* Bytes below 0x7c make no NaN or infinity in any dtype, and with the top bit they make both signs. */
static void check_same_as_baseline(int dtype, int op) {
    enum { BYTES = 2 * BLOCK_BYTES + 24 };
    uint64_t dice = 1;
    uint8_t *memory[4];
    for (int index = 0; index < 4; index++) {
        memory[index] = malloc(BYTES);
        for (int i = 0; i < BYTES; i++) memory[index][i] = (uint8_t)(roll(&dice, 0x50) + 0x80 * roll(&dice, 2));
    }
    const void *operands[] = {memory[0], memory[1], memory[2]};
    reduce_with(&baseline_kernels, dtype, op, memory[3], operands, 3, BYTES);
    reduce(dtype, op, memory[1], operands, 3, BYTES);
    CHECK(!memcmp(memory[1], memory[3], BYTES));
    for (int index = 0; index < 4; index++) free(memory[index]);
}

static void check(const struct kernels *kernels) {
    check_conversions(kernels, (struct format){PLUGSHM_FLOAT16, 10, 15});
    check_conversions(kernels, (struct format){PLUGSHM_BFLOAT16, 7, 127});
    check_nan_wins(kernels, PLUGSHM_MIN);
    check_nan_wins(kernels, PLUGSHM_MAX);
}

void test_kernels(void) {
    check(&baseline_kernels);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) check(&avx2_kernels);
#endif
    for (int dtype = 0; dtype < PLUGSHM_DTYPES; dtype++)
        for (int op = 0; op < PLUGSHM_OPS; op++)
            if (can_reduce(dtype, op)) check_same_as_baseline(dtype, op);
}
