/* grpc.reflection.v1 and v1alpha, from the descriptors of api/ that the build puts in the program.
 */
#include <google/protobuf/descriptor.pb-c.h>
#include <grpc/reflection/v1/reflection.pb-c.h>
#include <string.h>

#include "server/services/services.h"

__asm__(".pushsection .rodata\n"
        "descriptors_start: .incbin \"" DESCRIPTORS_PATH "\"\n"
        "descriptors_end:\n"
        ".popsection");
extern const char descriptors_start[] __attribute__((visibility("hidden")));
extern const char descriptors_end[] __attribute__((visibility("hidden")));

typedef Google__Protobuf__FileDescriptorSet FileSet;
typedef Google__Protobuf__FileDescriptorProto File;
typedef Grpc__Reflection__V1__ServerReflectionRequest Request;
typedef Grpc__Reflection__V1__ServerReflectionResponse Response;

#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWERS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

/* What follows `name` and a dot in a symbol: "" if that is all of it, NULL if it starts otherwise.
 */
static const char *below(const char *symbol, const char *name) {
    size_t length = strlen(name);
    if (strncmp(symbol, name, length) != 0) return NULL;
    if (symbol[length] == '.') return symbol[length + 1] ? symbol + length + 1 : NULL;
    return symbol[length] ? NULL : "";
}

/* Every kind of definition has a `name`, and holds the definitions within it in repeated fields, so
 * one walk serves them all. */
static bool defines(const ProtobufCMessage *scope, const char *symbol) {
    if (!symbol || !*symbol) return symbol != NULL;
    const ProtobufCMessageDescriptor *type = scope->descriptor;
    for (const ProtobufCFieldDescriptor *f = type->fields; f < type->fields + type->n_fields; f++) {
        if (f->type != PROTOBUF_C_TYPE_MESSAGE || f->label != PROTOBUF_C_LABEL_REPEATED) continue;
        const ProtobufCFieldDescriptor *name =
            protobuf_c_message_descriptor_get_field_by_name(f->descriptor, "name");
        size_t count = *(const size_t *)((const char *)scope + f->quantifier_offset);
        void *const *members = *(void *const *const *)((const char *)scope + f->offset);
        for (size_t i = 0; name && i < count; i++) {
            const char *text = *(char *const *)((const char *)members[i] + name->offset);
            if (defines(members[i], below(symbol, text))) return true;
        }
    }
    return false;
}

static const File *file_named(const FileSet *set, const char *name) {
    for (size_t i = 0; i < set->n_file; i++)
        if (strcmp(set->file[i]->name, name) == 0) return set->file[i];
    return NULL;
}

static const File *file_defining(const FileSet *set, const char *symbol) {
    for (size_t i = 0; i < set->n_file; i++) {
        const char *rest = below(symbol, set->file[i]->package);
        if (rest && *rest && defines(&set->file[i]->base, rest)) return set->file[i];
    }
    return NULL;
}

static Status send_error(RpcCall *call, Response response, StatusCode code, char *message) {
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = (int32_t)code;
    error.error_message = message;
    response.message_response_case = ANSWERS(ERROR_RESPONSE);
    response.error_response = &error;
    return rpc_send(call, &response.base);
}

static Status send_file(RpcCall *call, Response response, const FileSet *set, const File *file) {
    if (!file) return send_error(call, response, STATUS_NOT_FOUND, "the API has no such name");
    Arena *arena = rpc_scratch(call);
    const File **files = ARENA_NEW(arena, const File *, set->n_file);
    ProtobufCBinaryData *packed = ARENA_NEW(arena, ProtobufCBinaryData, set->n_file);
    if (!files || !packed) return status_out_of_memory();
    size_t count = 0;
    files[count++] = file;
    for (size_t i = 0; i < count; i++) {
        for (size_t k = 0; k < files[i]->n_dependency; k++) {
            const File *import = file_named(set, files[i]->dependency[k]);
            size_t place = 0;
            while (place < count && files[place] != import) place++;
            if (import && place == count) files[count++] = import;
        }
        packed[i].data = arena_alloc(arena, 1, protobuf_c_message_get_packed_size(&files[i]->base));
        if (!packed[i].data) return status_out_of_memory();
        packed[i].len = protobuf_c_message_pack(&files[i]->base, packed[i].data);
    }
    Grpc__Reflection__V1__FileDescriptorResponse found =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    found.file_descriptor_proto = packed;
    found.n_file_descriptor_proto = count;
    response.message_response_case = ANSWERS(FILE_DESCRIPTOR_RESPONSE);
    response.file_descriptor_response = &found;
    return rpc_send(call, &response.base);
}

static Status send_services(RpcCall *call, Response response) {
    size_t methods = 0;
    while (services_methods[methods].service) methods++;
    Grpc__Reflection__V1__ListServiceResponse list =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    list.service = message_array(&grpc__reflection__v1__service_response__descriptor, methods,
                                 rpc_scratch(call));
    if (!list.service) return status_out_of_memory();
    for (const RpcMethod *method = services_methods; method->service; method++)
        if (method == services_methods || strcmp(method->service, method[-1].service) != 0)
            list.service[list.n_service++]->name = (char *)method->service;
    response.message_response_case = ANSWERS(LIST_SERVICES_RESPONSE);
    response.list_services_response = &list;
    return rpc_send(call, &response.base);
}

/* The API has no extensions. */
static Status send_extensions(RpcCall *call, Response response, const FileSet *set, char *type) {
    if (!file_defining(set, type)) return send_file(call, response, set, NULL);
    Grpc__Reflection__V1__ExtensionNumberResponse none =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    none.base_type_name = type;
    response.message_response_case = ANSWERS(ALL_EXTENSION_NUMBERS_RESPONSE);
    response.all_extension_numbers_response = &none;
    return rpc_send(call, &response.base);
}

static Status reflect(RpcCall *call, const void *message) {
    const Request *request = message;
    Response response = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    response.valid_host = request->host;
    response.original_request = (Request *)request;
    size_t size = (uintptr_t)descriptors_end - (uintptr_t)descriptors_start;
    const FileSet *set = message_unpack(&google__protobuf__file_descriptor_set__descriptor,
                                        descriptors_start, size, rpc_scratch(call));
    if (!set) return status_out_of_memory();
    switch (request->message_request_case) {
    case ASKS(FILE_BY_FILENAME):
        return send_file(call, response, set, file_named(set, request->file_by_filename));
    case ASKS(FILE_CONTAINING_SYMBOL):
        return send_file(call, response, set, file_defining(set, request->file_containing_symbol));
    case ASKS(FILE_CONTAINING_EXTENSION): return send_file(call, response, set, NULL);
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        return send_extensions(call, response, set, request->all_extension_numbers_of_type);
    case ASKS(LIST_SERVICES): return send_services(call, response);
    default: return send_error(call, response, STATUS_INVALID_ARGUMENT, "nothing was asked");
    }
}

const RpcHandler rpc_reflection = {.receive = reflect};
