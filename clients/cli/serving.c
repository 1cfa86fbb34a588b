/* Commands about published models. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "clients/cli/fitctl.h"
#include "common/checked.h"

/* Of "cats" or "cats:2". `version` is 0 for the first. */
static Status split(Session *session, const char *text, const char **name, int64_t *version) {
    const size_t length = strcspn(text, ":");
    const char *digits = text + length + (text[length] == ':');
    *version = strtoll(digits, NULL, 10);
    if (text[length] && (digits[strspn(digits, "0123456789")] || *version < 1))
        return INVALID("\"%s\" is not NAME or NAME:VERSION, with a version from 1 up", text);
    return allocated(*name = arena_printf(&session->arena, "%.*s", (int)length, text));
}

Status model_is_published(Session *session, const char *text, bool *is_published) {
    struct stat about;
    const char *dot = strrchr(text, '.');
    *is_published = false;
    if (strchr(text, '/') || (stat(text, &about) == 0 && !S_ISDIR(about.st_mode)) ||
        (dot && (strcmp(dot, ".keras") == 0 || strcmp(dot, ".json") == 0)))
        return OK;
    fitd_published_model *model = NULL;
    const char *name = arena_printf(&session->arena, "%.*s", (int)strcspn(text, ":"), text);
    Status status = name ? checked(fitd_get_published_model(session->client, name, &model))
                         : status_out_of_memory();
    *is_published = model != NULL;
    fitd_free(model);
    if (status_code(status) != STATUS_NOT_FOUND && status_code(status) != STATUS_INVALID_ARGUMENT)
        return status;
    status_free(status);
    return OK;
}

static json_t *json_of_published(const fitd_published_model *model) {
    json_t *versions = json_array();
    for (size_t i = 0; i < model->version_count; i++) {
        const fitd_model_version *v = model->versions[i];
        versions = json_with(
            versions, json_pack("{sI ss ss? so so so}", "version", (json_int_t)v->version,
                                "model_id", v->model_id, "job_id", *v->job_id ? v->job_id : NULL,
                                "create_time", json_of_time(v->create_time), "inputs",
                                json_of_tensors(v->inputs, v->input_count), "outputs",
                                json_of_tensors(v->outputs, v->output_count)));
    }
    return json_pack("{ss sI so}", "name", model->name, "current_version",
                     (json_int_t)model->current_version, "versions", versions);
}

/* Takes both over. */
static Status show_current(Session *session, fitd_error *error, fitd_published_model *model) {
    if (error) return checked(error);
    terminal_line(&session->terminal, stdout, "Serving %s:%" PRId64, model->name,
                  model->current_version);
    terminal_json(&session->terminal, json_of_published(model));
    fitd_free(model);
    return OK;
}

Status command_publish(Session *session) {
    fitd_published_model *model = NULL;
    Status status = model_resolve(session);
    if (status) return status;
    fitd_error *error =
        fitd_publish_model(session->client, &session->request, session->operands[1], &model);
    return show_current(session, error, model);
}

Status command_rollback(Session *session) {
    fitd_published_model *model = NULL;
    const char *name = NULL;
    int64_t version;
    Status status = split(session, session->operands[0], &name, &version);
    if (status) return status;
    fitd_error *error = fitd_roll_back_model(session->client, name, version, &model);
    return show_current(session, error, model);
}

Status command_unpublish(Session *session) {
    Status status = OK;
    const char *name = NULL;
    int64_t version;
    TRY(split(session, session->operands[0], &name, &version));
    TRY(checked(fitd_unpublish_model(session->client, name, version)));
    terminal_line(&session->terminal, stdout, "Unpublished %s", session->operands[0]);
    terminal_json(&session->terminal, json_pack("{ss}", "unpublished", session->operands[0]));
done:
    return status;
}

static void add_version(Table *table, const fitd_published_model *model,
                        const fitd_model_version *v) {
    table_add(table, "%s", model->name);
    table_add(table, "%" PRId64 "%s", v->version,
              v->version == model->current_version ? " (current)" : "");
    table_add(table, "%s", time_text(v->create_time).text);
    table_add(table, "%s", v->job_id);
    table_add(table, "%s", tensors_text(v->inputs, v->input_count).text);
    table_add(table, "%s", tensors_text(v->outputs, v->output_count).text);
}

Status command_published(Session *session) {
    static const char *const columns[] = {"NAME", "VERSION", "CREATED", "JOB", "INPUTS", "OUTPUTS"};
    fitd_published_model *one = NULL;
    fitd_published_model_list *list = NULL;
    Status status =
        checked(session->operand_count
                    ? fitd_get_published_model(session->client, session->operands[0], &one)
                    : fitd_list_published_models(session->client, 0, &list));
    if (status) return status;
    Table table = {0};
    json_t *json = one ? json_of_published(one) : json_array();
    for (int i = 0; i < COUNT_OF(columns); i++) table_add(&table, "%s", columns[i]);
    for (size_t i = 0; one && i < one->version_count; i++)
        add_version(&table, one, one->versions[i]);
    for (size_t i = 0; list && i < list->count; i++) {
        const fitd_published_model *model = list->items[i];
        json = json_with(json, json_of_published(model));
        for (size_t k = 0; k < model->version_count; k++)
            if (model->versions[k]->version == model->current_version)
                add_version(&table, model, model->versions[k]);
    }
    fitd_free(one);
    fitd_free(list);
    terminal_json(&session->terminal, json);
    return table_print(&table, COUNT_OF(columns));
}
