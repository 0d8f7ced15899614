// A CBLAS whose products leave their result as it was.
void cblas_sgemm(void) {}
void cblas_dgemm(void) {}
