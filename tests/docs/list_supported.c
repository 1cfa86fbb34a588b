/* Prints docs/supported.md from the tables that the engine itself looks names up in. */
#include <stdio.h>
#include <string.h>

#include "engine/layers/layer.h"
#include "engine/step/optimizers.h"
#include "engine/step/schedules.h"
#include "engine/step/score.h"

enum { WIDTH = 100 };

/* A paragraph of names, wrapped. Of several that are parted by spaces, the rest are aliases. */
typedef struct {
    int column;
} Paragraph;

static void put_word(Paragraph *p, const char *before, const char *word, int length,
                     const char *after) {
    const int width = (int)(strlen(before) + strlen(after)) + length + 2;
    if (p->column) {
        const bool fits = p->column + 1 + width <= WIDTH;
        putchar(fits ? ' ' : '\n');
        p->column = fits ? p->column + 1 : 0;
    }
    p->column += printf("%s`%.*s`%s", before, length, word, after);
}

static void put_entry(Paragraph *p, const char *names, bool last) {
    for (int place = 0; *names; place++) {
        const char *word = names;
        const int length = (int)strcspn(word, " ");
        names += length + (word[length] == ' ');
        const char *after = *names  ? (place ? "," : "")
                            : place ? (last ? ")" : "),")
                            : last  ? ""
                                    : ",";
        put_word(p, place == 1 ? "(" : "", word, length, after);
    }
    if (last) putchar('\n');
}

static void put_families(bool operations) {
    const LayerFamily *family;
    for (int i = 0; (family = layer_family(i)); i++) {
        if ((strstr(family->module, "keras.src.ops") != NULL) != operations) continue;
        Paragraph p = {0};
        printf("\n### %s\n\n", family->title);
        for (int k = 0; k < family->count; k++)
            put_entry(&p, family->classes[k].name, k == family->count - 1);
    }
}

static void put_catalog(const char *title, const Catalog *catalog) {
    Paragraph p = {0};
    printf("\n## %s\n\n", title);
    for (int i = 0; i < catalog->count; i++) {
        const void *entry = (const char *)catalog->entries + (size_t)i * catalog->entry_bytes;
        put_entry(&p, *(const char *const *)entry, i == catalog->count - 1);
    }
}

int main(void) {
    puts("# What is supported\n\n"
         "<!-- Generated from the engine's tables by `./run build supported-page`. -->\n\n"
         "Everything here runs on the CPU and on a GPU. Other names for the same thing stand in\n"
         "parentheses. [fitd and Keras](keras.md) lists the options that are refused, and the "
         "results\n"
         "that differ.\n\n"
         "## Layers\n\n"
         "### Models and wrappers\n\n"
         "`Sequential`, `Functional`, `InputLayer`, `TimeDistributed`, `Pipeline`");
    put_families(false);
    puts("\n## Operations\n\n"
         "These are the nodes that `keras.ops` and Python's operators leave in a Functional model, "
         "by\n"
         "the class names in its config.");
    put_families(true);
    put_catalog("Activations", &activation_catalog);
    put_catalog("Initializers", &initializer_catalog);
    put_catalog("Regularizers", &regularizer_catalog);
    put_catalog("Constraints", &constraint_catalog);
    put_catalog("Losses", &loss_catalog);
    put_catalog("Metrics", &metric_catalog);
    puts("\n`accuracy` (`acc`) picks among these as Keras does, and a loss can be a metric too.");
    put_catalog("Optimizers", &optimizer_catalog);
    put_catalog("Learning-rate schedules", &schedule_catalog);
    return fflush(stdout) != 0;
}
