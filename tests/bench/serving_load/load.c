/* The clients of tests/bench/serving.py. Each asks the model "mlp" for one row at a time.
 *
 *     latency ADDRESS SECONDS PAUSE   a health check and a prediction in turns, and a pause
 *     load ADDRESS SECONDS CLIENTS    predictions alone, each client on a thread of its own */
#include <fitd.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"

enum { SIDE = 28, MAX_CLIENTS = 256 };

typedef struct {
    fitd_client *client;
    double end;
    long answers;
} Client;

static void require(fitd_error *error) {
    if (!error) return;
    fprintf(stderr, "%s\n", fitd_error_message(error));
    _exit(EXIT_FAILURE);
}

static float image[SIDE * SIDE];

static void predict(fitd_client *client) {
    const fitd_tensor x = {.rank = 3, .shape = {1, SIDE, SIDE}, .data = image};
    const fitd_data data = FITD_DATA(.x = &x, .x_count = 1);
    fitd_prediction *prediction = NULL;
    require(
        fitd_predict(client, &FITD_REQUEST(.model_published = "mlp", .data = &data), &prediction));
    fitd_free(prediction);
}

static fitd_client *connect_to(const char *address) {
    fitd_client *client = NULL;
    require(fitd_client_create(
        &(fitd_client_options){sizeof(fitd_client_options), .address = address}, &client));
    predict(client);
    return client;
}

/* Prints the microseconds of each pair. */
static void measure_latency(const char *address, double seconds, double pause) {
    fitd_client *client = connect_to(address);
    for (const double end = clock_seconds() + seconds; clock_seconds() < end;) {
        if (pause > 0) usleep((useconds_t)(pause * 1e6));
        const double began = clock_seconds();
        require(fitd_check_health(client));
        const double between = clock_seconds();
        predict(client);
        printf("%.1f %.1f\n", (between - began) * 1e6, (clock_seconds() - between) * 1e6);
    }
    fitd_client_destroy(client);
}

static void *keep_asking(void *context) {
    Client *c = context;
    for (; clock_seconds() < c->end; c->answers++) predict(c->client);
    return NULL;
}

/* Prints the answers in a second. */
static void measure_load(const char *address, double seconds, int count) {
    Client clients[MAX_CLIENTS];
    pthread_t threads[MAX_CLIENTS];
    for (int i = 0; i < count; i++) clients[i] = (Client){.client = connect_to(address)};
    const double began = clock_seconds();
    for (int i = 0; i < count; i++) {
        clients[i].end = began + seconds;
        if (pthread_create(&threads[i], NULL, keep_asking, &clients[i]) != 0) _exit(EXIT_FAILURE);
    }
    long answers = 0;
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        answers += clients[i].answers;
    }
    printf("%.0f\n", (double)answers / (clock_seconds() - began));
    for (int i = 0; i < count; i++) fitd_client_destroy(clients[i].client);
}

int main(int argc, char **argv) {
    if (argc != 5) return EXIT_FAILURE;
    const double seconds = strtod(argv[3], NULL), last = strtod(argv[4], NULL);
    for (int i = 0; i < SIDE * SIDE; i++) image[i] = (float)(i * 7919 % 256) / 255;
    if (strcmp(argv[1], "latency") == 0)
        measure_latency(argv[2], seconds, last);
    else if (last >= 1 && last <= MAX_CLIENTS)
        measure_load(argv[2], seconds, (int)last);
    else
        return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
