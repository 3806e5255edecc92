#include "reduce.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

enum { WIDENED = 512 }; /* Elements at a time, which stay in the first cache. */

static const struct kernels *best = &baseline_kernels;

/* A thread may flush denormals to zero, as after torch.set_flush_denormal, and would then get other bits than its
 * peers. So reductions run in the default mode. */
#if defined(__x86_64__)

enum { DEFAULT_MODE = 0x1f80, FLAGS = 0x3f };

static uint64_t float_mode(void) { return _mm_getcsr() & ~(unsigned)FLAGS; }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }

__attribute__((constructor)) static void choose_kernels(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C)) best = &avx2_kernels;
}

#elif defined(__aarch64__)

enum { DEFAULT_MODE = 0 };

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

#else

enum { DEFAULT_MODE = 0 };

static uint64_t float_mode(void) { return DEFAULT_MODE; }
static void set_float_mode(uint64_t mode) { (void)mode; }

#endif

size_t width_of(int dtype) {
    static const size_t widths[PLUGSHM_DTYPES] = {
        [PLUGSHM_FLOAT16] = 2, [PLUGSHM_BFLOAT16] = 2, [PLUGSHM_FLOAT32] = 4, [PLUGSHM_FLOAT64] = 8,
        [PLUGSHM_INT8] = 1,    [PLUGSHM_UINT8] = 1,    [PLUGSHM_INT32] = 4,   [PLUGSHM_INT64] = 8,
    };
    return widths[dtype];
}

static bool is_widened(int dtype) { return dtype == PLUGSHM_FLOAT16 || dtype == PLUGSHM_BFLOAT16; }

bool can_reduce(int dtype, int op) {
    return op < PLUGSHM_OPS && baseline_kernels.plain[is_widened(dtype) ? PLUGSHM_FLOAT32 : dtype][op];
}

static void reduce_widened(const struct kernels *kernels, int dtype, int op, uint16_t *result,
                           const void *const *operands, int count, size_t length) {
    _Alignas(64) float total[WIDENED] = {0}, next[WIDENED] = {0};
    for (size_t start = 0; start < length; start += WIDENED) {
        size_t part = length - start < WIDENED ? length - start : WIDENED;
        size_t blocks = (part * sizeof(float) + BLOCK_BYTES - 1) / BLOCK_BYTES;
        kernels->widen[dtype](total, (const uint16_t *)operands[0] + start, part);
        for (int index = 1; index < count; index++) {
            kernels->widen[dtype](next, (const uint16_t *)operands[index] + start, part);
            kernels->plain[PLUGSHM_FLOAT32][op](total, (const void *[]){total, next}, 2, blocks);
        }
        kernels->narrow[dtype](result + start, total, part);
    }
}

static void reduce_plain(kernel *combine, char *result, const void *const *operands, int count, size_t bytes) {
    size_t rest = bytes % BLOCK_BYTES, start = bytes - rest;
    combine(result, operands, count, bytes / BLOCK_BYTES);
    if (!rest) return;
    union {
        _Alignas(64) float singles[BLOCK_BYTES / sizeof(float)];
        double doubles[BLOCK_BYTES / sizeof(double)];
        uint32_t words[BLOCK_BYTES / sizeof(uint32_t)];
        uint64_t longs[BLOCK_BYTES / sizeof(uint64_t)];
    } total = {{0}}, next = {{0}};
    memcpy(&total, (const char *)operands[0] + start, rest);
    for (int index = 1; index < count; index++) {
        memcpy(&next, (const char *)operands[index] + start, rest);
        combine(&total, (const void *[]){&total, &next}, 2, 1);
    }
    memcpy(result + start, &total, rest);
}

void reduce_with(const struct kernels *kernels, int dtype, int op, void *result, const void *const *operands, int count,
                 size_t bytes) {
    uint64_t mode = float_mode();
    if (mode != DEFAULT_MODE) set_float_mode(DEFAULT_MODE);
    if (is_widened(dtype))
        reduce_widened(kernels, dtype, op, result, operands, count, bytes / width_of(dtype));
    else
        reduce_plain(kernels->plain[dtype][op], result, operands, count, bytes);
    if (mode != DEFAULT_MODE) set_float_mode(mode);
}

void reduce(int dtype, int op, void *result, const void *const *operands, int count, size_t bytes) {
    reduce_with(best, dtype, op, result, operands, count, bytes);
}
