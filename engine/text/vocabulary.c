/* Open addressing in a table that is at most half full. */
#include "engine/text/vocabulary.h"

#include <string.h>
#include <sys/random.h>

#include "engine/text/hash.h"

typedef struct VocabularySlot {
    uint32_t hash;
    int32_t place; /* the token's number plus 1, or 0 */
} Slot;

enum { FIRST_SLOTS = 16, MAX_SLOTS = 1 << 30 };

bool bytes_equal(Bytes a, Bytes b) {
    return a.size == b.size && memcmp(a.data, b.data, (size_t)a.size) == 0;
}

static Slot *find_slot(const Vocabulary *v, Bytes token, uint32_t hash) {
    for (uint32_t i = hash;; i++) {
        Slot *slot = &v->slots[i & (v->slot_count - 1)];
        if (!slot->place || (slot->hash == hash && bytes_equal(v->tokens[slot->place - 1], token)))
            return slot;
    }
}

int vocabulary_find(const Vocabulary *v, Bytes token) {
    return v->count ? find_slot(v, token, (uint32_t)hash_keyed(token, v->key))->place - 1 : -1;
}

static bool grow(Vocabulary *v, Arena *arena) {
    const Vocabulary old = *v;
    const uint32_t count = old.slots ? 2 * old.slot_count : FIRST_SLOTS;
    Slot *slots = count <= MAX_SLOTS ? ARENA_NEW(arena, Slot, count) : NULL;
    if (!slots) return false;
    if (!old.slots && getrandom(v->key, sizeof v->key, 0) < 0) v->key[0] = (uintptr_t)slots;
    v->slots = slots;
    v->slot_count = count;
    for (uint32_t i = 0; old.slots && i < old.slot_count; i++) {
        const Slot slot = old.slots[i];
        if (slot.place) *find_slot(v, v->tokens[slot.place - 1], slot.hash) = slot;
    }
    return true;
}

int vocabulary_add(Vocabulary *v, Bytes token, Arena *arena) {
    if (2 * (uint32_t)v->count >= v->slot_count && !grow(v, arena)) return -1;
    const uint32_t hash = (uint32_t)hash_keyed(token, v->key);
    Slot *slot = find_slot(v, token, hash);
    if (slot->place) return slot->place - 1;
    uint8_t *copy = ARENA_NEW(arena, uint8_t, token.size + 1);
    Bytes *added = copy ? ARENA_PUSH(arena, v->tokens, v->count) : NULL;
    if (!added) return -1;
    *added = (Bytes){memcpy(copy, token.data, (size_t)token.size), token.size};
    *slot = (Slot){hash, v->count};
    return v->count - 1;
}
