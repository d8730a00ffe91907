from seqloom.launch.cli import main

main()
