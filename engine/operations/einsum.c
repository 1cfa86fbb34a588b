#include "engine/operations/einsum.h"

#include <ctype.h>
#include <string.h>

static int length(const Labels *labels) {
    return (int)strlen(labels->text);
}

static bool has(const Labels *labels, char label) {
    return strchr(labels->text, label);
}

static bool append(Labels *labels, char label) {
    const int end = length(labels);
    if (end < MAX_RANK) labels->text[end] = label;
    return end < MAX_RANK;
}

static int occurrences(const Labels *lists, int count, char label) {
    int found = 0;
    for (int i = 0; i < count; i++)
        for (const char *p = lists[i].text; *p; p++) found += *p == label;
    return found;
}

/* Gives the rest of the text, or NULL. */
static const char *read_labels(const char *text, Labels *labels) {
    for (; *text && *text != ',' && *text != '-'; text++) {
        const bool dots = strncmp(text, "...", 3) == 0 && !has(labels, '.');
        if (*text == ' ') continue;
        if (!(dots || isalpha((unsigned char)*text)) || !append(labels, *text)) return NULL;
        if (dots) text += 2;
    }
    return text;
}

static bool read_equation(const char *text, Equation *e) {
    for (;; text++) {
        if (e->count == MAX_TERMS) return false;
        text = read_labels(text, &e->terms[e->count++]);
        if (!text) return false;
        if (*text != ',') break;
    }
    if (*text)
        return strncmp(text, "->", 2) == 0 && (text = read_labels(text + 2, &e->output)) && !*text;
    bool fits = true; /* the output is the ellipsis, and the letters that occur once, in order */
    for (int label = '.'; label <= 'z'; label++) {
        const int found = occurrences(e->terms, e->count, (char)label);
        if (found == 1 || (found && label == '.')) fits &= append(&e->output, (char)label);
    }
    return fits;
}

bool equation_read(Config *c, const char *field, const char *text, int count, Equation *e) {
    *e = (Equation){0};
    if (!text) {
        config_problem(c, field, "is required");
        return false;
    }
    bool valid = read_equation(text, e) && e->count == count;
    for (const char *p = e->output.text; *p; p++)
        valid &= !strchr(p + 1, *p) && (*p == '.' || occurrences(e->terms, e->count, *p));
    if (!valid)
        config_problem(c, field, "\"%s\" is not an equation for %d operands of at most %d axes",
                       text, count, MAX_RANK);
    return valid;
}

/* The digits count down to 0, so that ellipses line up at their ends. */
static bool spell_out(Labels *labels, int axes) {
    Labels spelled = {0};
    bool fits = true;
    for (const char *p = labels->text; *p; p++) {
        if (*p != '.') fits &= append(&spelled, *p);
        for (int i = axes - 1; *p == '.' && i >= 0; i--) fits &= append(&spelled, (char)('0' + i));
    }
    *labels = spelled;
    return fits;
}

bool equation_expand(Graph *g, Equation *e, const int *ranks) {
    int most = 0;
    for (int i = 0; i < e->count; i++) {
        Labels *term = &e->terms[i];
        const int elided = has(term, '.') ? ranks[i] - length(term) + 1 : 0;
        if (!spell_out(term, elided) || length(term) != ranks[i])
            return graph_fail(g, "the equation does not suit an operand with %d axes", ranks[i]);
        most = (int)max_i64(most, elided);
    }
    return spell_out(&e->output, most) ||
           graph_fail(g, "the result has more than %d axes", MAX_RANK);
}

/* A value with labels, none of them twice, and none for an axis of size 1. */
typedef struct {
    Value *value;
    Labels labels;
} Term;

typedef struct {
    Graph *g;
    int64_t sizes[128]; /* by label */
} Summation;

static Shape shape_of(const Summation *s, const Labels *labels) {
    Shape shape = SCALAR;
    for (const char *p = labels->text; *p; p++) shape.dims[shape.rank++] = s->sizes[(int)*p];
    return shape;
}

static int place_of(const Labels *labels, char label) {
    return (int)(strchr(labels->text, label) - labels->text);
}

/* Puts the axes in the order of `wanted`, whose other labels are passed over. */
static Value *arrange(Graph *g, Term term, const Labels *wanted, int lists) {
    int order[MAX_RANK] = {0}, count = 0;
    for (int i = 0; i < lists; i++)
        for (const char *p = wanted[i].text; *p; p++)
            if (has(&term.labels, *p)) order[count++] = place_of(&term.labels, *p);
    return graph_transpose(g, term.value, order);
}

/* Of two axes of one size. It becomes the last axis. */
static Value *diagonal(Graph *g, Value *x, int first, int second) {
    const int last = value_shape(x).rank - 1;
    x = move_axis(g, move_axis(g, x, second, last), first, last);
    if (!x) return NULL;
    Shape shape = value_shape(x);
    const int64_t size = shape.dims[last];
    shape.dims[--shape.rank] = 0;
    shape.dims[last - 1] = size * size;
    return graph_slice(g, graph_reshape(g, x, shape), last - 1, 0, size, size + 1);
}

/* Recursion takes away an axis each time. */
static Term without_repeats(Graph *g, Term term) {
    for (const char *p = term.labels.text; *p; p++) {
        const char *again = strchr(p + 1, *p), *start = term.labels.text;
        if (!again) continue;
        Term rest = {.value = diagonal(g, term.value, (int)(p - start), (int)(again - start))};
        for (const char *q = start; *q; q++)
            if (q != p && q != again) append(&rest.labels, *q);
        append(&rest.labels, *p);
        return without_repeats(g, rest);
    }
    return term;
}

static Term make_term(Summation *s, Value *x, const Labels *labels) {
    const Shape shape = value_shape(x);
    Term term = {0};
    for (int i = 0; i < shape.rank; i++) {
        int64_t *size = &s->sizes[(int)labels->text[i]];
        if (shape.dims[i] == 1) continue;
        if (*size != 1 && *size != shape.dims[i])
            return (Term){.value =
                              graph_fail(s->g, "axis %d of %s does not match the other operands", i,
                                         shape_text(shape).text)};
        *size = shape.dims[i];
        append(&term.labels, labels->text[i]);
    }
    term.value = graph_reshape(s->g, x, shape_of(s, &term.labels));
    return without_repeats(s->g, term);
}

/* Sums over the axes whose labels none of the lists has. */
static Term sum_unneeded(Graph *g, Term term, const Labels *lists, int count) {
    Term rest = {.value = term.value};
    unsigned axes = 0;
    for (int i = 0; term.labels.text[i]; i++) {
        if (occurrences(lists, count, term.labels.text[i]))
            append(&rest.labels, term.labels.text[i]);
        else
            axes |= 1U << i;
    }
    if (axes) rest.value = typed_sum(g, term.value, axes, false);
    return rest;
}

/* (B, M, K) times (B, K, N). The kernel has no integers, and no use without a sum. */
static Value *multiply_matrices(Graph *g, Value *a, Value *b) {
    if (!a || !b) return NULL;
    if (value_dtype(a) == DTYPE_F32 && value_shape(a).dims[2] > 1) return graph_matmul(g, a, b);
    Value *products = typed_map(g, FN_MULTIPLY, insert_axis(g, a, 3), insert_axis(g, b, 1));
    return value_shape(a).dims[2] > 1 ? typed_sum(g, products, 1U << 2, false) : products;
}

/* `later` has the labels that are still needed afterwards. */
static Term contract(const Summation *s, Term a, Term b, const Labels *later, int count) {
    enum { BATCH, ROWS, INNER, COLUMNS, GROUPS };
    Graph *g = s->g;
    if (!a.value || !b.value) return (Term){0};
    Labels groups[GROUPS] = {0};
    for (const char *p = a.labels.text; *p; p++)
        append(&groups[!has(&b.labels, *p)             ? ROWS
                       : occurrences(later, count, *p) ? BATCH
                                                       : INNER],
               *p);
    for (const char *p = b.labels.text; *p; p++)
        if (!has(&a.labels, *p)) append(&groups[COLUMNS], *p);

    Term y = {0};
    int64_t n[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        n[i] = shape_elements(shape_of(s, &groups[i]));
        for (const char *p = groups[i].text; i != INNER && *p; p++)
            if (!append(&y.labels, *p))
                return (Term){
                    .value = graph_fail(g, "a partial result has more than %d axes", MAX_RANK)};
    }
    Value *left =
        graph_reshape(g, arrange(g, a, groups, GROUPS), SHAPE(n[BATCH], n[ROWS], n[INNER]));
    Value *right =
        graph_reshape(g, arrange(g, b, groups, GROUPS), SHAPE(n[BATCH], n[INNER], n[COLUMNS]));
    y.value = graph_reshape(g, multiply_matrices(g, left, right), shape_of(s, &y.labels));
    return y;
}

static void note_rows(Call *c, const Equation *e, const Operand *operands) {
    const char batch = e->output.text[0];
    for (int i = 0; i < e->count; i++) {
        const Labels *term = &e->terms[i];
        const Shape shape = value_shape(operands[i].value);
        operation_mixes_rows(c, operands[i].rows && term->text[0] != batch);
        for (int k = operands[i].rows; k < shape.rank; k++)
            operation_mixes_rows(c,
                                 term->text[k] == batch && (operands[i].rows || shape.dims[k] > 1));
    }
}

/* Operands are taken from left to right. */
Value *einsum(Call *c, const Equation *e, const Operand *operands) {
    Summation s = {.g = c->g};
    for (int i = 0; i < COUNT_OF(s.sizes); i++) s.sizes[i] = 1;
    Term terms[MAX_TERMS] = {0};
    Labels needed[MAX_TERMS + 1];
    for (int i = 0; i < e->count; i++) {
        terms[i] = make_term(&s, operands[i].value, &e->terms[i]);
        if (!terms[i].value) return NULL;
        needed[i] = terms[i].labels;
    }
    needed[e->count] = e->output;
    note_rows(c, e, operands);

    Term y = sum_unneeded(s.g, terms[0], needed + 1, e->count);
    for (int i = 1; i < e->count; i++) {
        needed[i] = y.labels;
        const Term next = sum_unneeded(s.g, terms[i], needed + i, e->count - i + 1);
        y = contract(&s, y, next, needed + i + 1, e->count - i);
    }
    if (!y.value) return NULL;
    return graph_reshape(s.g, arrange(s.g, y, &e->output, 1), shape_of(&s, &e->output));
}
