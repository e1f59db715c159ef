from weightferry.cli import main

main()
