/* grpc.health.v1.Health. All services serve from the start, and stop together. */
#include <grpc/health/v1/health.pb-c.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "server/services/services.h"

#define SERVING_STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

typedef struct HealthWatch {
    RpcCall *call; /* NULL until it is listed */
    LIST_ENTRY(HealthWatch) link;
    bool known;
    Grpc__Health__V1__HealthCheckResponse__ServingStatus sent;
} HealthWatch;

struct Health {
    atomic_bool stopped;
    pthread_mutex_t lock;
    LIST_HEAD(, HealthWatch) watches;
};

Status health_create(Health **created) {
    Health *health = *created = calloc(1, sizeof *health);
    if (health) pthread_mutex_init(&health->lock, NULL);
    return allocated(health);
}

void health_stop(Health *health) {
    if (!health) return;
    atomic_store(&health->stopped, true);
    pthread_mutex_lock(&health->lock);
    for (HealthWatch *w = LIST_FIRST(&health->watches); w; w = LIST_NEXT(w, link))
        rpc_wake(w->call);
    pthread_mutex_unlock(&health->lock);
}

bool health_is_serving(const Health *health) {
    return !atomic_load(&health->stopped);
}

void health_destroy(Health *health) {
    if (health) pthread_mutex_destroy(&health->lock);
    free(health);
}

static bool is_known(const char *service) {
    const RpcMethod *method = services_methods;
    while (method->service && strcmp(method->service, service) != 0) method++;
    return method->service || !*service;
}

static Status check(RpcCall *call, const void *message) {
    const Grpc__Health__V1__HealthCheckRequest *request = message;
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    if (!is_known(request->service))
        return status_new(STATUS_NOT_FOUND, "there is no service \"%s\"", request->service);
    bool stopped = atomic_load(&services_of(call)->health->stopped);
    response.status = stopped ? SERVING_STATUS(NOT_SERVING) : SERVING_STATUS(SERVING);
    return rpc_send(call, &response.base);
}

static Status send_change(RpcCall *call) {
    HealthWatch *watch = rpc_state(call);
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    bool stopped = atomic_load(&services_of(call)->health->stopped);
    response.status = stopped ? SERVING_STATUS(NOT_SERVING) : SERVING_STATUS(SERVING);
    if (!watch->known) response.status = SERVING_STATUS(SERVICE_UNKNOWN);
    if (response.status == watch->sent)
        return stopped ? status_new(STATUS_UNAVAILABLE, "the server is stopping") : OK;
    watch->sent = response.status;
    return rpc_send(call, &response.base);
}

static Status start_watch(RpcCall *call, const void *message) {
    const Grpc__Health__V1__HealthCheckRequest *request = message;
    Health *health = services_of(call)->health;
    HealthWatch *watch = rpc_state(call);
    watch->call = call;
    watch->known = is_known(request->service);
    pthread_mutex_lock(&health->lock);
    LIST_INSERT_HEAD(&health->watches, watch, link);
    pthread_mutex_unlock(&health->lock);
    return send_change(call);
}

static void release_watch(RpcCall *call) {
    Health *health = services_of(call)->health;
    HealthWatch *watch = rpc_state(call);
    pthread_mutex_lock(&health->lock);
    if (watch->call) LIST_REMOVE(watch, link);
    pthread_mutex_unlock(&health->lock);
}

const RpcHandler rpc_health_check = {.receive = check, .immediate = true};
const RpcHandler rpc_health_watch = {
    .receive = start_watch,
    .resume = send_change,
    .release = release_watch,
    .state_bytes = sizeof(HealthWatch),
    .immediate = true,
};
