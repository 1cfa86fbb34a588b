#include "server/monitor/tfevents.h"

#include <png.h>
#include <stdbool.h>
#include <string.h>
#include <tfevents.pb-c.h>

#include "server/rpc/message.h"

enum { DT_FLOAT = 1, DT_DOUBLE = 2, DT_STRING = 7 }; /* TensorFlow's numbers */

/* Records */

/* CRC-32C, rotated and shifted as the format asks. */
static uint8_t *put_checksum(uint8_t *to, const uint8_t *bytes, size_t size) {
    uint32_t crc = ~0u;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
    }
    crc = (~crc >> 15 | ~crc << 17) + 0xa282ead8u;
    return mempcpy(to, &crc, sizeof crc);
}

/* Each event is its size and its bytes, and a checksum follows both. */
static Status frame(Tfevents__Event *const *events, int count, Arena *arena,
                    ProtobufCBinaryData *bytes) {
    bytes->len = 0;
    for (int i = 0; i < count; i++)
        bytes->len +=
            tfevents__event__get_packed_size(events[i]) + sizeof(uint64_t) + 2 * sizeof(uint32_t);
    uint8_t *at = bytes->data = arena_alloc(arena, bytes->len, 1);
    for (int i = 0; at && i < count; i++) {
        const uint64_t size = tfevents__event__get_packed_size(events[i]);
        at = put_checksum(mempcpy(at, &size, sizeof size), (const uint8_t *)&size, sizeof size);
        tfevents__event__pack(events[i], at);
        at = put_checksum(at + size, at, size);
    }
    return allocated(bytes->data);
}

Status tfevents_header(double time, Arena *arena, ProtobufCBinaryData *bytes) {
    Tfevents__Event event = TFEVENTS__EVENT__INIT;
    event.wall_time = time;
    event.file_version = "brain.Event:2";
    return frame((Tfevents__Event *[]){&event}, 1, arena, bytes);
}

/* Summaries */

static bool set_shape(Tfevents__Shape *shape, size_t rank, const int64_t *sizes, Arena *arena) {
    shape->n_dim = rank;
    shape->dim = message_array(&tfevents__axis__descriptor, rank, arena);
    for (size_t i = 0; shape->dim && i < rank; i++) shape->dim[i]->size = sizes[i];
    return shape->dim != NULL;
}

/* The width and the height as text, and then a PNG for each image. */
static bool set_images(Tfevents__Tensor *tensor, const Summary *s, Arena *arena) {
    const int64_t image_bytes = (int64_t)s->height * s->width * s->channels;
    const int64_t count = 2 + s->size / image_bytes;
    ProtobufCBinaryData *strings = tensor->string_val =
        ARENA_NEW(arena, ProtobufCBinaryData, count);
    tensor->n_string_val = (size_t)count;
    if (!strings) return false;
    for (int i = 0; i < 2; i++) {
        char *text = arena_printf(arena, "%d", i ? s->height : s->width);
        if (!text) return false;
        strings[i] = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    }
    for (int64_t i = 2; i < count; i++) {
        /* These formats are numbered by their channels: gray, with alpha, RGB, with alpha. */
        png_image image = {.version = PNG_IMAGE_VERSION,
                           .width = (png_uint_32)s->width,
                           .height = (png_uint_32)s->height,
                           .format = (png_uint_32)s->channels - 1};
        png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
        uint8_t *png = arena_alloc(arena, size, 1);
        const char *pixels = (const char *)s->bytes + (i - 2) * image_bytes;
        if (!png || !png_image_write_to_memory(&image, png, &size, 0, pixels, 0, NULL))
            return false;
        strings[i] = (ProtobufCBinaryData){size, png};
    }
    return set_shape(tensor->tensor_shape, 1, &count, arena);
}

/* All the messages of one event. */
typedef struct {
    Tfevents__Values values;
    Tfevents__Value value, *pointer;
    Tfevents__Metadata metadata;
    Tfevents__Plugin plugin;
    Tfevents__Tensor tensor;
    Tfevents__Shape shape;
    ProtobufCBinaryData bytes;
} Parts;

static bool describe(Tfevents__Event *event, const Summary *s, Arena *arena) {
    static const struct {
        char *plugin, *version;
        int32_t dtype;
    } kinds[] = {
        [SUMMARY_SCALAR] = {"scalars", "", DT_FLOAT},
        [SUMMARY_HISTOGRAM] = {"histograms", "", DT_DOUBLE},
        [SUMMARY_IMAGES] = {"images", "", DT_STRING},
        [SUMMARY_MODEL] = {"graph_keras_model", "1", DT_STRING},
    };
    Parts *p = ARENA_NEW(arena, Parts, 1);
    char *tag = utf8_clean(s->tag, TEXT_LIMIT, arena);
    if (!p || !tag) return false;
    const ProtobufCBinaryData bytes = {(size_t)s->size, (uint8_t *)s->bytes};
    *p = (Parts){TFEVENTS__VALUES__INIT,
                 TFEVENTS__VALUE__INIT,
                 &p->value,
                 TFEVENTS__METADATA__INIT,
                 TFEVENTS__PLUGIN__INIT,
                 TFEVENTS__TENSOR__INIT,
                 TFEVENTS__SHAPE__INIT,
                 bytes};
    event->summary = &p->values;
    p->values.n_value = 1;
    p->values.value = &p->pointer;
    p->value.tag = tag;
    p->value.metadata = &p->metadata;
    p->value.tensor = &p->tensor;
    p->metadata.plugin_data = &p->plugin;
    p->plugin.plugin_name = kinds[s->kind].plugin;
    p->plugin.content = kinds[s->kind].version;
    p->tensor.dtype = kinds[s->kind].dtype;
    p->tensor.tensor_shape = &p->shape;
    if (s->kind == SUMMARY_IMAGES) return set_images(&p->tensor, s, arena);
    if (s->kind == SUMMARY_MODEL) {
        p->tensor.n_string_val = 1;
        p->tensor.string_val = &p->bytes;
        return true;
    }
    p->tensor.tensor_content = bytes;
    const int64_t buckets[] = {s->size / (int64_t)sizeof(double[3]), 3};
    return s->kind == SUMMARY_SCALAR || set_shape(&p->shape, 2, buckets, arena);
}

Status tfevents_records(const Summaries *summaries, double time, Arena *arena,
                        ProtobufCBinaryData *bytes) {
    Tfevents__Event **events =
        message_array(&tfevents__event__descriptor, (size_t)summaries->count, arena);
    if (!events) return status_out_of_memory();
    for (int i = 0; i < summaries->count; i++) {
        events[i]->wall_time = time;
        events[i]->step = summaries->step;
        if (!describe(events[i], &summaries->items[i], arena))
            return status_new(STATUS_RESOURCE_EXHAUSTED, "cannot encode %s",
                              summaries->items[i].tag);
    }
    return frame(events, summaries->count, arena, bytes);
}
