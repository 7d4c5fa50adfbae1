// Quantizes a weight to int8, and computes y += relu(x * W^T) with it.
#include <stdio.h>
#include <woq/woq.h>

enum { M = 2, N = 2, K = 64 };

int main(void) {
  float w[N][K], x[M][K], row[K];
  float y[M][N] = {{128, 1}, {256, 1}};
  for (int k = 0; k < K; ++k) {
    w[0][k] = -1;
    w[1][k] = 1;
    x[0][k] = 1;
    x[1][k] = 2;
  }

  // A view says where the numbers are. With no strides, it is dense and row-major.
  const woq_matrix w_view = {.data = w, .dtype = WOQ_FLOAT32, .rows = N, .cols = K};
  woq_matrix x_view = {.data = x, .dtype = WOQ_FLOAT32, .rows = M, .cols = K};
  const woq_matrix y_view = {.data = y, .dtype = WOQ_FLOAT32, .rows = M, .cols = N};
  const woq_multiply_options options = {
      .struct_size = sizeof options, .activation = WOQ_ACTIVATION_RELU, .residual = y_view};
  const int32_t index = 1;
  const woq_matrix index_view = {.data = &index, .dtype = WOQ_INT32, .rows = 1, .cols = 1};
  const woq_matrix row_view = {.data = row, .dtype = WOQ_FLOAT32, .rows = 1, .cols = K};

  woq_packed* weight;
  woq_error error;
  if (woq_quantize(&w_view, WOQ_FORMAT_INT8, NULL, &weight, &error) != WOQ_OK ||
      woq_multiply(&x_view, weight, &y_view, &options, &error) != WOQ_OK ||
      woq_dequantize(weight, &row_view, &index_view, 0, &error) != WOQ_OK) {
    fprintf(stderr, "%s\n", error.text);
    woq_packed_free(weight);
    return 1;
  }
  for (int m = 0; m < M; ++m) printf("%g %g\n", y[m][0], y[m][1]);
  printf("W[1, 0] = %g\n", row[0]);

  // A mistake gets a message, and leaves y as it was.
  x_view.cols = K - 1;
  if (woq_multiply(&x_view, weight, &y_view, NULL, &error) != WOQ_OK) puts(error.text);

  woq_packed_free(weight);
  return 0;
}
