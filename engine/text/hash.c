/* Both are fixed by their published definitions, down to the last constant. */
#include "engine/text/hash.h"

#include <string.h>

static const uint64_t k0 = 0xc3a5c85c97cb3127, k1 = 0xb492b66fbe98f273, k2 = 0x9ae16a3b2f90404f;

static uint64_t load(const uint8_t *at, size_t size) {
    uint64_t word = 0;
    memcpy(&word, at, size);
    return word;
}

static uint64_t word_at(const uint8_t *at) {
    return load(at, sizeof(uint64_t));
}

static uint64_t right(uint64_t x, int bits) {
    return x >> bits | x << (64 - bits);
}

static uint64_t fold(uint64_t x) {
    return x ^ x >> 47;
}

static uint64_t join(uint64_t u, uint64_t v, uint64_t factor) {
    return fold((v ^ fold((u ^ v) * factor)) * factor) * factor;
}

static uint64_t fingerprint_short(const uint8_t *s, uint64_t size) {
    const uint64_t factor = k2 + 2 * size;
    const uint8_t *end = s + size;
    if (size == 0) return k2;
    if (size < 4) {
        const uint64_t y = s[0] + ((uint64_t)s[size / 2] << 8), z = size + ((uint64_t)end[-1] << 2);
        return fold(y * k2 ^ z * k0) * k2;
    }
    if (size < 8) return join(size + (load(s, 4) << 3), load(end - 4, 4), factor);
    if (size <= 16) {
        const uint64_t a = word_at(s) + k2, b = word_at(end - 8);
        return join(right(b, 37) * factor + a, (right(a, 25) + b) * factor, factor);
    }
    const uint64_t a = word_at(s) * (size <= 32 ? k1 : k2), b = word_at(s + 8);
    const uint64_t c = word_at(end - 8) * factor;
    const uint64_t y = right(a + b, 43) + right(c, 30) + word_at(end - 16) * k2;
    const uint64_t z = join(y, a + right(b + k2, 18) + c, factor);
    if (size <= 32) return z;
    const uint64_t e = word_at(s + 16) * factor, f = word_at(s + 24);
    const uint64_t g = (y + word_at(end - 32)) * factor, h = (z + word_at(end - 24)) * factor;
    return join(right(e + f, 43) + right(g, 30) + h, e + right(f + a, 18) + g, factor);
}

typedef struct {
    uint64_t x, y, z, v[2], w[2];
} Farm;

static void mix_32(const uint8_t *s, uint64_t a, uint64_t b, uint64_t pair[2]) {
    a += word_at(s);
    const uint64_t last = word_at(s + 24), sum = a + word_at(s + 8) + word_at(s + 16);
    pair[0] = sum + last;
    pair[1] = right(b + a + last, 21) + right(sum, 44) + a;
}

static void mix_64(Farm *f, const uint8_t *s, uint64_t factor, uint64_t weight) {
    const uint64_t x =
        right(f->x + f->y + f->v[0] + word_at(s + 8), 37) * factor ^ f->w[1] * weight;
    f->y =
        right(f->y + f->v[1] + word_at(s + 48), 42) * factor + f->v[0] * weight + word_at(s + 40);
    f->x = right(f->z + f->w[0], 33) * factor;
    f->z = x;
    mix_32(s, f->v[1] * factor, x + f->w[0], f->v);
    mix_32(s + 32, f->x + f->w[1], f->y + word_at(s + 16), f->w);
}

uint64_t hash_fingerprint(Bytes bytes) {
    enum { SEED = 81, BLOCK = 64 };
    const uint8_t *s = bytes.data, *end = s + bytes.size;
    if (bytes.size <= BLOCK) return fingerprint_short(s, (uint64_t)bytes.size);
    Farm f = {.x = SEED * k2 + word_at(s), .y = SEED * k1 + 113};
    f.z = fold(f.y * k2 + 113) * k2;
    for (; end - s > BLOCK; s += BLOCK) mix_64(&f, s, k1, 1);
    const uint64_t factor = k1 + ((f.z & 0xff) << 1);
    f.w[0] += (uint64_t)(end - s - 1);
    f.v[0] += f.w[0];
    f.w[0] += f.v[0];
    mix_64(&f, end - BLOCK, factor, 9);
    return join(join(f.v[0], f.w[0], factor) + fold(f.y) * k0 + f.z,
                join(f.v[1], f.w[1], factor) + f.x, factor);
}

static inline void sip_round(uint64_t v[4]) {
    v[0] += v[1];
    v[2] += v[3];
    v[1] = right(v[1], 64 - 13) ^ v[0];
    v[3] = right(v[3], 64 - 16) ^ v[2];
    v[0] = right(v[0], 32) + v[3];
    v[2] += v[1];
    v[1] = right(v[1], 64 - 17) ^ v[2];
    v[3] = right(v[3], 64 - 21) ^ v[0];
    v[2] = right(v[2], 32);
}

static inline void sip_absorb(uint64_t v[4], uint64_t word) {
    v[3] ^= word;
    sip_round(v);
    sip_round(v);
    v[0] ^= word;
}

uint64_t hash_keyed(Bytes bytes, const uint64_t key[2]) {
    uint64_t v[4] = {key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d,
                     key[0] ^ 0x6c7967656e657261, key[1] ^ 0x7465646279746573};
    uint64_t last = (uint64_t)bytes.size << 56;
    int64_t at = 0;
    for (; at + 8 <= bytes.size; at += 8) sip_absorb(v, word_at(bytes.data + at));
    for (; at < bytes.size; at++) last |= (uint64_t)bytes.data[at] << at % 8 * 8;
    sip_absorb(v, last);
    v[2] ^= 0xff;
    for (int i = 0; i < 4; i++) sip_round(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
