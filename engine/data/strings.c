#include "engine/data/strings.h"

#include <inttypes.h>
#include <string.h>

Status strings_take(Bytes *packed, Bytes *string) {
    uint32_t size = 0;
    const int64_t rest = packed->size - (int64_t)sizeof size;
    if (rest >= 0) memcpy(&size, packed->data, sizeof size);
    if (size > rest)
        return INVALID("the strings are cut off; each is its size in 4 bytes, and then its bytes");
    *string = (Bytes){packed->data + sizeof size, size};
    *packed = (Bytes){string->data + size, rest - size};
    return OK;
}

static Status allocate(int64_t count, int64_t text_bytes, Arena *arena, HostTensor *tensor) {
    if (count != shape_elements(tensor->shape))
        return INVALID("it has %" PRId64 " strings, and shape %s takes %" PRId64, count,
                       shape_text(tensor->shape).text, shape_elements(tensor->shape));
    tensor->dtype = DTYPE_STRING;
    tensor->data =
        arena_alloc(arena, 1, (size_t)count * sizeof(StringElement) + (size_t)text_bytes);
    return allocated(tensor->data);
}

static void put(HostTensor *tensor, int64_t index, int64_t count, int64_t *before, Bytes string) {
    StringElement *element = (StringElement *)tensor->data + index;
    *element = string_element(index, count, *before, string.size);
    if (string.size) memcpy((char *)element + element->distance, string.data, (size_t)string.size);
    *before += string.size;
}

Status strings_from_list(const Bytes *strings, int64_t count, Arena *arena, HostTensor *tensor) {
    int64_t total = 0, before = 0;
    for (int64_t i = 0; i < count; i++) total += strings[i].size;
    Status status = allocate(count, total, arena, tensor);
    for (int64_t i = 0; !status && i < count; i++) put(tensor, i, count, &before, strings[i]);
    return status;
}

Status strings_unpack(Bytes packed, Arena *arena, HostTensor *tensor) {
    Status status = OK;
    Bytes string = {0};
    int64_t count = 0, total = 0, before = 0;
    for (Bytes rest = packed; rest.size > 0; count++, total += string.size)
        TRY(strings_take(&rest, &string));
    TRY(allocate(count, total, arena, tensor));
    for (int64_t i = 0; i < count; i++) {
        TRY(strings_take(&packed, &string));
        put(tensor, i, count, &before, string);
    }
done:
    return status;
}

int64_t strings_text_bytes(const HostTensor *tensor) {
    const Bytes last = string_at(tensor, shape_elements(tensor->shape) - 1);
    return last.data + last.size - string_at(tensor, 0).data;
}

Status strings_pack(const HostTensor *tensor, Arena *arena, Bytes *packed) {
    const int64_t count = shape_elements(tensor->shape);
    packed->size = count * (int64_t)sizeof(uint32_t) + strings_text_bytes(tensor);
    uint8_t *end = arena_alloc(arena, 1, (size_t)packed->size);
    packed->data = end;
    for (int64_t i = 0; end && i < count; i++) {
        const Bytes string = string_at(tensor, i);
        end = mempcpy(end, &(uint32_t){(uint32_t)string.size}, sizeof(uint32_t));
        end = mempcpy(end, string.data, (size_t)string.size);
    }
    return allocated(end);
}

bool strings_are_sound(const HostTensor *tensor, int64_t room) {
    const StringElement *elements = tensor->data;
    const int64_t count = shape_elements(tensor->shape);
    room -= count * (int64_t)sizeof *elements;
    for (int64_t i = 0, before = 0; i < count; before += elements[i++].size)
        if (elements[i].size < 0 || elements[i].size > room - before ||
            elements[i].distance != string_element(i, count, before, 0).distance)
            return false;
    return count > 0;
}
