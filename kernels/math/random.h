/* Counter-based randomness: a draw is a pure function of a key and an index, so it is the same on
 * every device, for any number of threads, and after a restart. All arithmetic is in 32 bits, which
 * every vector unit multiplies. */
#ifndef KERNELS_MATH_RANDOM_H
#define KERNELS_MATH_RANDOM_H

#include "kernels/math/inline.h"

/* A bijection in which every input bit flips every output bit about half the time. The shifts and
 * multipliers are those of Chris Wellons's lowbias32. */
MATH_INLINE uint32_t random_mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}

/* 32 random bits. They also serve as the key of a new, unrelated stream. */
MATH_INLINE uint32_t random_bits(uint32_t index, uint32_t key) {
    return random_mix(random_mix(index + 0x9e3779b9U) ^ key);
}

MATH_INLINE uint32_t random_key(uint64_t seed) {
    return random_bits((uint32_t)seed, random_mix((uint32_t)(seed >> 32)));
}

/* In (0, 1), both ends left out, so that its logarithm is finite. */
MATH_INLINE float random_uniform(uint32_t index, uint32_t key) {
    return ((float)(int32_t)(random_bits(index, key) >> 9) + 0.5f) * (1.0f / 8388608.0f);
}

/* One pass of a Feistel network, which permutes the first power of four that reaches `count`. */
MATH_INLINE uint32_t random_scramble(uint32_t index, uint32_t count, uint32_t key) {
    uint32_t half = 2; /* a narrower network reaches too few permutations */
    MATH_UNROLL
    for (int bits = 4; bits < 32; bits += 2) half += count > 1U << bits;
    const uint32_t mask = (1U << half) - 1;
    uint32_t left = index >> half, right = index & mask;
    MATH_UNROLL
    for (uint32_t round = 0; round < 8; round++) {
        /* Adding, where the textbook has xor, lets the permutation be odd too. */
        const uint32_t mixed = (left + random_bits(right | round << 16, key)) & mask;
        left = right;
        right = mixed;
    }
    return left << half | right;
}

/* Where a random permutation of 0..count-1 sends `index`, which is below `count`. It is scrambled
 * until it is in range again, so shuffling needs no table however many rows there are. */
MATH_INLINE uint32_t random_permute(uint32_t index, uint32_t count, uint32_t key) {
    if (index >= count) return index;
    do index = random_scramble(index, count, key);
    while (index >= count);
    return index;
}

#endif
