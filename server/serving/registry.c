#include "server/serving/registry.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/checked.h"
#include "common/text.h"
#include "server/rpc/message.h"
#include "server/serving/warming.h"

enum {
    MAX_NAME = 64,
    MAX_VERSIONS = 1000,
    DEFAULT_PAGE = 100,
    LARGEST_PAGE = 1000,
    PAGE_BYTES = 1 << 20,
};

/* It never changes: a new one takes its place. */
typedef struct Name {
    struct Name *next;
    Arena arena;
    const char *owner;
    Fitd__V1__PublishedModel *info;
    Resident *current; /* with a reference and a pin */
} Name;

struct Registry {
    RegistryOptions options;
    pthread_mutex_t changing; /* is held through a change, so its holder may read the list too */
    pthread_mutex_t lock;
    Name *names; /* in order */
};

static Status copy_info(const Fitd__V1__PublishedModel *info, Arena *arena,
                        Fitd__V1__PublishedModel **copy) {
    const size_t size = protobuf_c_message_get_packed_size(&info->base);
    uint8_t *bytes = malloc(size);
    if (bytes) protobuf_c_message_pack(&info->base, bytes);
    *copy = bytes ? message_unpack(info->base.descriptor, bytes, size, arena) : NULL;
    free(bytes);
    return allocated(*copy);
}

/* Reading */

/* Where the name is in the list, or would be. */
static Name **place_of(Registry *registry, const char *name) {
    Name **place = &registry->names;
    while (*place && strcmp((*place)->info->name, name) < 0) place = &(*place)->next;
    return place;
}

static Name *find(Registry *registry, const char *name) {
    Name *found = *place_of(registry, name);
    return found && strcmp(found->info->name, name) == 0 ? found : NULL;
}

static Status no_name(const char *name) {
    if (!*name) return INVALID("the published model's name is missing");
    return status_new(STATUS_NOT_FOUND, "no model is published as \"%s\"", name);
}

static Status no_version(const char *name, int64_t version) {
    return status_new(STATUS_NOT_FOUND, "\"%s\" has no version %" PRId64, name, version);
}

Status registry_find(Registry *registry, const char *name, const char *version, Served *served) {
    const size_t digits = strspn(version, "0123456789");
    if (version[digits] || digits > 18)
        return INVALID("a version is a whole number, and \"%s\" is not", version);
    int64_t number = strtoll(version, NULL, 10);
    pthread_mutex_lock(&registry->lock);
    const Name *found = find(registry, name);
    if (found && !digits) number = found->info->current_version;
    const Fitd__V1__ModelVersion *wanted = found ? published_version(found->info, number) : NULL;
    served->version = number;
    if (wanted) snprintf(served->file.text, sizeof served->file.text, "%s", wanted->model_id);
    pthread_mutex_unlock(&registry->lock);
    return wanted ? OK : found ? no_version(name, number) : no_name(name);
}

Status registry_resolve(Registry *registry, const char *reference, Served *served) {
    char name[MAX_NAME + 1];
    const size_t length = strcspn(reference, ":");
    if (length > MAX_NAME || (reference[length] && !reference[length + 1]))
        return no_name(reference);
    snprintf(name, sizeof name, "%.*s", (int)length, reference);
    return registry_find(registry, name, reference + length + !!reference[length], served);
}

Status registry_get(Registry *registry, const char *name, Arena *arena,
                    Fitd__V1__PublishedModel **model) {
    pthread_mutex_lock(&registry->lock);
    const Name *found = find(registry, name);
    Status status = found ? copy_info(found->info, arena, model) : no_name(name);
    pthread_mutex_unlock(&registry->lock);
    return status;
}

/* A token is the first name of its page. */
Status registry_list(Registry *registry, int32_t size, const char *token, Arena *arena,
                     Page *page) {
    if (size < 0) return INVALID("page_size must not be negative, and is %" PRId32, size);
    const size_t most = size ? (size_t)min_i64(size, LARGEST_PAGE) : DEFAULT_PAGE;
    *page = (Page){ARENA_NEW(arena, void *, most), 0, ""};
    Status status = allocated((void *)page->infos);
    pthread_mutex_lock(&registry->lock);
    const Name *name = *place_of(registry, token);
    for (size_t bytes = 0; !status && name && page->count < most && bytes < PAGE_BYTES;
         name = name->next) {
        status = copy_info(name->info, arena, (void *)&page->infos[page->count++]);
        bytes += protobuf_c_message_get_packed_size(&name->info->base);
    }
    if (!status && name)
        status = allocated(page->next_token = arena_printf(arena, "%s", name->info->name));
    pthread_mutex_unlock(&registry->lock);
    return status;
}

/* Names in memory */

static void name_destroy(Registry *registry, Name *name) {
    if (!name) return;
    resident_release(name->current); /* its pin keeps it until the next line */
    if (name->current) residents_pin(registry->options.residents, name->current, -1);
    arena_clear(&name->arena);
    free(name);
}

/* The caller destroys it, whatever the outcome. */
static Status name_create(Registry *registry, const char *owner,
                          const Fitd__V1__PublishedModel *info, Name **created) {
    Status status = OK;
    const Fitd__V1__ModelVersion *current = published_version(info, info->current_version);
    if (!current) return status_new(STATUS_DATA_LOSS, "\"%s\" is damaged", info->name);
    Name *name = *created = calloc(1, sizeof *name);
    TRY(allocated(name));
    TRY(allocated(name->owner = arena_printf(&name->arena, "%s", owner)));
    TRY(copy_info(info, &name->arena, &name->info));
    TRY(residents_find(registry->options.residents, current->model_id, &name->current));
    residents_pin(registry->options.residents, name->current, 1);
done:
    return status;
}

/* Takes `fresh` over, which is NULL to remove the name. Queries under way keep their resident. */
static void replace(Registry *registry, const char *name, Name *fresh) {
    pthread_mutex_lock(&registry->lock);
    Name **place = place_of(registry, name), *old = find(registry, name);
    Name *rest = old ? old->next : *place;
    if (fresh) fresh->next = rest;
    *place = fresh ? fresh : rest;
    pthread_mutex_unlock(&registry->lock);
    name_destroy(registry, old);
}

/* It describes the current version afresh, in the name's own copy. */
static Status warm(Registry *registry, Name *name) {
    return warm_for_inputs(name->current, &registry->options.loading, &name->arena,
                           published_version(name->info, name->info->current_version));
}

Status registry_create(const RegistryOptions *options, Registry **created) {
    Status status = OK;
    Arena arena = {0};
    Name *name = NULL;
    PublishedRow *rows = NULL;
    int count = 0;
    Registry *registry = *created = malloc(sizeof *registry);
    TRY(allocated(registry));
    *registry = (Registry){*options, .changing = PTHREAD_MUTEX_INITIALIZER,
                           .lock = PTHREAD_MUTEX_INITIALIZER};
    TRY(store_published_list(options->store, &arena, &rows, &count));
    for (const PublishedRow *row = rows; row < rows + count; row++) {
        TRY(name_create(registry, row->owner, row->info, &name));
        Status failure = warm(registry, name);
        log_printf(options->logger, failure ? LOG_ERROR : LOG_INFO, "%s %s:%" PRId64 "%s%s",
                   failure ? "cannot load" : "serving", row->info->name, row->info->current_version,
                   failure ? ": " : "", failure ? status_message(failure) : "");
        status_free(failure);
        replace(registry, row->info->name, name);
        name = NULL;
    }
done:
    name_destroy(registry, name);
    arena_clear(&arena);
    return status;
}

void registry_destroy(Registry *registry) {
    while (registry && registry->names) replace(registry, registry->names->info->name, NULL);
    free(registry);
}

/* Changes */

/* Clients take a name where they take a path, so it must not look like one. */
static Status check_name(const char *name) {
    const char *allowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-";
    if (*name && !strchr("._-", *name) && !name[strspn(name, allowed)] &&
        strlen(name) <= MAX_NAME && !ends_with(name, ".keras") && !ends_with(name, ".json"))
        return OK;
    return INVALID("a name has 1 to %d letters, digits and \"._-\", starts with a letter or a "
                   "digit, and does not end in .keras or .json; \"%s\" is not one",
                   MAX_NAME, name);
}

/* Begins a change, which `end_change` ends, whatever the outcome. Gives a copy to edit. */
static Status begin_change(Registry *registry, const NameChange *change, bool creates,
                           Fitd__V1__PublishedModel **info) {
    pthread_mutex_lock(&registry->changing);
    const Name *old = find(registry, change->name);
    if (old && !change->is_admin && strcmp(old->owner, change->owner) != 0)
        return status_new(
            STATUS_PERMISSION_DENIED,
            "\"%s\" was published by another user; only they or an admin can change it",
            change->name);
    if (!old && !creates) return no_name(change->name);
    Fitd__V1__PublishedModel empty = FITD__V1__PUBLISHED_MODEL__INIT;
    empty.name = (char *)change->name;
    return copy_info(old ? old->info : &empty, change->arena, info);
}

static Status end_change(Registry *registry, Status status) {
    pthread_mutex_unlock(&registry->changing);
    return status;
}

/* Makes the edited copy the name's, first in the store. A new current version is warmed before. */
static Status commit(Registry *registry, const NameChange *change,
                     Fitd__V1__PublishedModel **info) {
    Status status = OK;
    const Name *old = find(registry, change->name);
    const bool swaps = !old || old->info->current_version != (*info)->current_version;
    Name *name = NULL;
    TRY(name_create(registry, old ? old->owner : change->owner, *info, &name));
    if (swaps) TRY(warm(registry, name));
    if (swaps && old) warm_like(name->current, old->current);
    TRY(copy_info(name->info, change->arena, info));
    const PublishedRow row = {name->owner, name->info};
    TRY(store_published_put(registry->options.store, change->owner, old ? old->info : NULL, &row));
    if (swaps)
        log_printf(registry->options.logger, LOG_INFO, "serving %s:%" PRId64, change->name,
                   name->info->current_version);
    replace(registry, change->name, name);
    name = NULL;
done:
    name_destroy(registry, name);
    return status;
}

Status registry_publish(Registry *registry, const NameChange *change, const char *file,
                        const char *job_id, Fitd__V1__PublishedModel **model) {
    Status status = check_name(change->name);
    if (status) return status;
    Google__Protobuf__Timestamp now = timestamp_now();
    Fitd__V1__ModelVersion version = FITD__V1__MODEL_VERSION__INIT;
    TRY(begin_change(registry, change, true, model));
    Fitd__V1__PublishedModel *info = *model;
    if (info->n_versions >= MAX_VERSIONS)
        TRY(status_new(STATUS_RESOURCE_EXHAUSTED,
                       "\"%s\" has %d versions, the most that a name can; unpublish an old one",
                       info->name, MAX_VERSIONS));
    Fitd__V1__ModelVersion **versions =
        ARENA_NEW(change->arena, Fitd__V1__ModelVersion *, info->n_versions + 1);
    TRY(allocated((void *)versions));
    version.version = info->current_version = ++info->last_version;
    version.model_id = (char *)file;
    version.job_id = (char *)job_id;
    version.create_time = &now;
    versions[0] = &version;
    for (size_t i = 0; i < info->n_versions; i++) versions[i + 1] = info->versions[i];
    info->versions = versions;
    info->n_versions++;
    TRY(commit(registry, change, model));
done:
    return end_change(registry, status);
}

Status registry_roll_back(Registry *registry, const NameChange *change, int64_t version,
                          Fitd__V1__PublishedModel **model) {
    Status status = OK;
    TRY(begin_change(registry, change, false, model));
    Fitd__V1__PublishedModel *info = *model;
    for (size_t i = 0; !version && i < info->n_versions; i++)
        if (info->versions[i]->version < info->current_version)
            version = info->versions[i]->version;
    if (!version)
        TRY(status_new(STATUS_FAILED_PRECONDITION, "\"%s\" has no version before %" PRId64,
                       info->name, info->current_version));
    if (!published_version(info, version)) TRY(no_version(info->name, version));
    info->current_version = version;
    TRY(commit(registry, change, model));
done:
    return end_change(registry, status);
}

Status registry_unpublish(Registry *registry, const NameChange *change, int64_t version) {
    Status status = OK;
    Fitd__V1__PublishedModel *info = NULL;
    TRY(begin_change(registry, change, false, &info));
    if (!version) {
        TRY(store_published_put(registry->options.store, change->owner, info, NULL));
        log_printf(registry->options.logger, LOG_INFO, "no longer serving %s", change->name);
        replace(registry, change->name, NULL);
        goto done;
    }
    if (!published_version(info, version)) TRY(no_version(info->name, version));
    if (version == info->current_version)
        TRY(status_new(STATUS_FAILED_PRECONDITION,
                       "version %" PRId64 " is the current one of \"%s\"; roll back first, or "
                       "unpublish the whole name",
                       version, info->name));
    size_t kept = 0;
    for (size_t i = 0; i < info->n_versions; i++)
        if (info->versions[i]->version != version) info->versions[kept++] = info->versions[i];
    info->n_versions = kept;
    TRY(commit(registry, change, &info));
done:
    return end_change(registry, status);
}
