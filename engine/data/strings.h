/* Tensors of strings. An element says where its bytes lie, counted from itself, and the bytes of
 * all elements follow the last element, in order. So a tensor is one block that works at any
 * address, and a range of its rows is a tensor too. Single elements cannot be copied.
 *
 * On the wire, strings are *packed*: each is its size in 4 bytes, little-endian, and its bytes.
 * Any thread may call. */
#ifndef ENGINE_DATA_STRINGS_H
#define ENGINE_DATA_STRINGS_H

#include "engine/data/dataset.h"

typedef struct {
    int64_t distance, size;
} StringElement;

static inline Bytes string_at(const HostTensor *tensor, int64_t index) {
    const StringElement *element = (const StringElement *)tensor->data + index;
    return (Bytes){(const uint8_t *)element + element->distance, element->size};
}

/* Element `index` of `count`, after `before` bytes of earlier ones. */
static inline StringElement string_element(int64_t index, int64_t count, int64_t before,
                                           int64_t size) {
    return (StringElement){(count - index) * (int64_t)sizeof(StringElement) + before, size};
}

/* Both give a tensor that has its shape a copy of its elements, whose number must suit that. */
MUST_CHECK Status strings_from_list(const Bytes *strings, int64_t count, Arena *arena,
                                    HostTensor *tensor);
MUST_CHECK Status strings_unpack(Bytes packed, Arena *arena, HostTensor *tensor);
MUST_CHECK Status strings_pack(const HostTensor *tensor, Arena *arena, Bytes *packed);

/* Takes the first string off packed ones. */
MUST_CHECK Status strings_take(Bytes *packed, Bytes *string);
/* The size of the elements' own bytes. */
int64_t strings_text_bytes(const HostTensor *tensor);
/* Whether elements that were read from a file make a tensor within its next `room` bytes. */
bool strings_are_sound(const HostTensor *tensor, int64_t room);

#endif
