/* Distinct tokens, numbered from 0 in the order in which they came. A zeroed Vocabulary is empty.
 * Any number of threads may search one that nobody adds to. */
#ifndef ENGINE_TEXT_VOCABULARY_H
#define ENGINE_TEXT_VOCABULARY_H

#include "engine/data/dataset.h"

typedef struct {
    Bytes *tokens;
    int count;
    struct VocabularySlot *slots;
    uint32_t slot_count;
    uint64_t key[2]; /* random, so that no chosen tokens make searches long */
} Vocabulary;

/* Gives -1 for a token that is not there. */
int vocabulary_find(const Vocabulary *vocabulary, Bytes token);
/* The same, but adds a copy of such a token, with a terminator. Gives -1 if memory runs out. */
int vocabulary_add(Vocabulary *vocabulary, Bytes token, Arena *arena);

bool bytes_equal(Bytes a, Bytes b);

#endif
