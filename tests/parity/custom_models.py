"""Models with Python code in them, written as in Keras's guides and examples."""

import keras
from keras import layers, ops


class Recommender(keras.Model):
    def __init__(self, users=7, movies=9, size=4):
        super().__init__()
        options = {"embeddings_initializer": "he_normal", "embeddings_regularizer": "l2"}
        self.user_vectors = layers.Embedding(users, size, **options)
        self.movie_vectors = layers.Embedding(movies, size, **options)
        self.user_bias, self.movie_bias = layers.Embedding(users, 1), layers.Embedding(movies, 1)
        self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

    def call(self, inputs):
        users, movies = inputs[:, 0], inputs[:, 1]
        match = ops.sum(self.user_vectors(users) * self.movie_vectors(movies), 1, keepdims=True)
        return ops.nn.sigmoid(match + self.user_bias(users) + self.movie_bias(movies) + self.offset)


class TokensAndPositions(layers.Layer):
    def __init__(self, length, words, size):
        super().__init__()
        self.tokens = layers.Embedding(words, size)
        self.positions = layers.Embedding(length, size)

    def call(self, x):
        return self.tokens(x) + self.positions(ops.arange(start=0, stop=ops.shape(x)[-1], step=1))


class TransformerBlock(layers.Layer):
    def __init__(self, size, heads, rate):
        super().__init__()
        self.attention = layers.MultiHeadAttention(heads, size)
        self.feed_forward = keras.Sequential([layers.Dense(8, "relu"), layers.Dense(size)])
        self.norms = [layers.LayerNormalization(epsilon=1e-6, name="norm") for _ in range(2)]
        self.dropout = layers.Dropout(rate)

    def call(self, x, training=False):
        x = self.norms[0](x + self.dropout(self.attention(x, x), training=training))
        return self.norms[1](x + self.dropout(self.feed_forward(x)))


def transformer(rate=0.0):
    inputs = keras.Input((None,))
    x = TransformerBlock(4, 2, rate)(TokensAndPositions(5, 11, 4)(inputs))
    return keras.Model(inputs, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))


class Custom(layers.Layer):
    """`Custom(lambda self, x, training: ..., dense=Dense(2), w=(3,))`; a shape makes a weight."""

    def __init__(self, function, name="custom", activity_regularizer=None, **parts):
        super().__init__(name=name, activity_regularizer=activity_regularizer)
        self.function = function
        for key, part in parts.items():
            is_shape = isinstance(part, tuple)
            setattr(
                self, key, self.add_weight(part, "random_normal", name=key) if is_shape else part
            )

    def call(self, x, training=None):
        return self.function(self, x, training)


class Chain(keras.Model):
    def __init__(self, *parts):
        super().__init__(name="chain")
        self.parts = list(parts)

    def call(self, x, training=None):
        for part in self.parts:
            x = part(x)
        return x
