"""Write rows in training order: queue each source, pack it into rows, mix those into segments."""
