from unilog.cli import main

main()
