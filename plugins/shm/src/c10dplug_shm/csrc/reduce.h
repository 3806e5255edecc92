/* Local arithmetic. Operands are combined in the order given and by the same instructions wherever they lie, so ranks
 * that reduce the same values get the same bits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "plugshm.h"

enum { BLOCK_BYTES = 256 };

/* `result` may be one of the operands. */
typedef void kernel(void *result, const void *const *operands, int count, size_t blocks);

/* The arithmetic for one set of instructions. 16-bit floats are reduced as float32, and rounded once. */
struct kernels {
    kernel *plain[PLUGSHM_DTYPES][PLUGSHM_OPS];
    void (*widen[PLUGSHM_BFLOAT16 + 1])(float *restrict wide, const uint16_t *restrict narrow, size_t length);
    void (*narrow[PLUGSHM_BFLOAT16 + 1])(uint16_t *restrict narrow, const float *restrict wide, size_t length);
};

extern const struct kernels baseline_kernels;
#if defined(__x86_64__)
extern const struct kernels avx2_kernels;
#endif

size_t width_of(int dtype);
bool can_reduce(int dtype, int op);
/* With the best kernels that this processor can run. */
void reduce(int dtype, int op, void *result, const void *const *operands, int count, size_t bytes);
void reduce_with(const struct kernels *kernels, int dtype, int op, void *result, const void *const *operands, int count,
                 size_t bytes);
