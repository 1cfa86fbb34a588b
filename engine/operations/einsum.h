/* Einstein summation, lowered to transposes, sums and matrix products. */
#ifndef ENGINE_OPERATIONS_EINSUM_H
#define ENGINE_OPERATIONS_EINSUM_H

#include "engine/operations/operand.h"

enum { MAX_TERMS = 8 };

/* A letter for each axis, or a digit for one that an ellipsis stands for. */
typedef struct {
    char text[MAX_RANK + 1];
} Labels;

typedef struct {
    int count;
    Labels terms[MAX_TERMS], output;
} Equation;

/* Reads NumPy's notation, and leaves a '.' for each ellipsis. False, with a problem in `field`, if
 * it is wrong for `count` operands of any shapes. */
bool equation_read(Config *c, const char *field, const char *text, int count, Equation *equation);
/* Spells out the ellipses for operands of these ranks. False, with the graph's error, if it fails.
 */
bool equation_expand(Graph *g, Equation *equation, const int *ranks);

/* The equation has no ellipsis left, and the operands have one type. Axes of size 1 broadcast. */
Value *einsum(Call *c, const Equation *equation, const Operand *operands);

#endif
