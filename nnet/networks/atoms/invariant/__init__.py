"""What SchNet, CGCNN and DOGSS share. These networks see only distances."""
