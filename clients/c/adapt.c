#include "clients/c/request.h"
#include "fitd/v1/adapt.pb-c.h"

fitd_error *fitd_adapt(fitd_client *client, const fitd_request *request, const char *const *layers,
                       uint32_t flags, fitd_model **model) {
    Status status = OK;
    Request parts = {0};
    Fitd__V1__AdaptRequest message = FITD__V1__ADAPT_REQUEST__INIT;
    *model = NULL;
    TRY(flags_check(flags, FITD_TEMPORARY));
    TRY(request_prepare(client, request, FOR_ADAPT, &parts));
    message.model = parts.fit.model;
    message.data = parts.fit.data;
    message.temporary = (flags & FITD_TEMPORARY) != 0;
    message.layers = (char **)layers;
    while (layers && layers[message.n_layers]) message.n_layers++;
    TRY(result_fetch(client, METHOD(adapt, "Adapt"), &message, &model_result, (void **)model));
done:
    arena_clear(&parts.arena);
    return as_error(status);
}
