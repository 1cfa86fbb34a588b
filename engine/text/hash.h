/* The two hashes by which TensorFlow spreads unknown tokens over buckets. Any thread may call. */
#ifndef ENGINE_TEXT_HASH_H
#define ENGINE_TEXT_HASH_H

#include "engine/data/dataset.h"

/* FarmHash's Fingerprint64. */
uint64_t hash_fingerprint(Bytes bytes);
/* SipHash-2-4. */
uint64_t hash_keyed(Bytes bytes, const uint64_t key[2]);

#endif
