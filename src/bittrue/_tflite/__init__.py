"""TFLite's file schema, as the reader and the writer both need it."""
