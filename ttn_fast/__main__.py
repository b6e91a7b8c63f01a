from ttn_fast.cli import main

main()
